"""A model that is ready to compile."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.export import ExportedProgram

from ptec.files import StrPath
from ptec.hf import tokenizer

# The inputs of one call, and what transformers gives for them.
Trial = tuple[tuple[Tensor, ...], list[Tensor]]


@dataclass
class Source:
    methods: dict[str, ExportedProgram]
    # Calls of `forward`, to be made in order on one loaded method.
    trials: Callable[[], Iterator[Trial]]
    constant_methods: dict[str, Any] = field(default_factory=dict)
    is_language_model: bool = False
    tokenizer_json: str | None = None

    def saving_tokenizer(self, program: StrPath) -> AbstractContextManager[Path | None]:
        """Around the saving of `program`: puts the tokenizer beside it, if there is one and the block ends well."""
        return nullcontext() if self.tokenizer_json is None else tokenizer.saving(self.tokenizer_json, program)
