"""What a backend is to the pipeline."""

from typing import NamedTuple

from ptec.passes import Pass


class Backend(NamedTuple):
    name: str
    delegate: str | None  # The name by which a file calls it.
    passes: tuple[Pass, ...]  # They leave the function scheduled. What is not delegated then goes to kernels.
