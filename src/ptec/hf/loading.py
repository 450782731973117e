"""From a model's name to its exported methods."""

import os

from ptec.api.model import Model
from ptec.errors import PtecError, ShapeError
from ptec.files import StrPath
from ptec.hf import hub
from ptec.hf.tasks import TASKS, identify


def load(
    name: StrPath, *, task: str | None = None, max_length: int | None = None, trust_remote_code: bool = False
) -> Model:
    """Loads and exports the model of that name on the Hub, or in that folder. Its configuration tells the task."""
    if max_length is not None and max_length < 2:
        raise ShapeError(f"--max-length must be at least 2, not {max_length}.")
    if task not in (None, *TASKS):
        raise PtecError(f"There is no task {task!r}. The tasks are: {', '.join(TASKS)}.")
    with hub.quiet():
        checkpoint = hub.Checkpoint(os.fspath(name), trust_remote_code)
        chosen, auto_class = identify(checkpoint.name, checkpoint.config, TASKS[task] if task else None)
        return chosen.build(checkpoint, auto_class, max_length)
