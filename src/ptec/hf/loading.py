"""From a model's name to its exported methods."""

import os
import warnings
from typing import Any

from ptec.api.model import Model
from ptec.errors import PtecError, PtecWarning, ShapeError
from ptec.files import StrPath
from ptec.hf import hub, metadata
from ptec.hf.tasks import TASKS, identify
from ptec.hf.tasks.task import Options, Task

# The constants that files have had from the first release on: those of any model, and those of a language model.
_FIRST_CONSTANTS = {metadata.TOKENIZER_DIGEST, metadata.TOKENIZER_ORIGINAL}
_RUNNERS = {
    metadata.CHUNK_LENGTH,
    metadata.MAX_LENGTH,
    metadata.VOCABULARY,
    metadata.BOS,
    metadata.EOS,
    metadata.CHAT_TEMPLATE,
}


def _refuse_idle_options(name: str, task: Task, options: Options) -> None:
    for option, value in options._asdict().items():
        if value not in (None, "auto") and option not in task.options:
            flag = f"--{option.replace('_', '-')}"
            raise PtecError(
                f"{name} is compiled for the task {task.name}, which has no use for {flag}. Leave out {flag}."
            )


def load(
    name: StrPath,
    *,
    task: str | None = None,
    max_length: int | None = None,
    max_batch: int | None = None,
    cache: str | None = None,
    trust_remote_code: bool = False,
) -> Model:
    """Loads and exports the model of that name on the Hub, or in that folder. Its configuration tells the task."""
    if max_length is not None and max_length < 2:
        raise ShapeError(f"--max-length must be at least 2, not {max_length}.")
    if max_batch is not None and max_batch < 1:
        raise ShapeError(f"--max-batch must be at least 1, not {max_batch}.")
    if task not in (None, *TASKS):
        raise PtecError(f"There is no task {task!r}. The tasks are: {', '.join(TASKS)}.")
    options = Options(max_length, max_batch, cache)
    with hub.quiet():
        checkpoint = hub.Checkpoint(os.fspath(name), trust_remote_code)
        chosen, auto_class = identify(checkpoint.name, checkpoint.config, TASKS[task] if task else None)
        _refuse_idle_options(checkpoint.name, chosen, options)
        model = chosen.build(checkpoint, auto_class, options)
        if task is None and (remark := chosen.remark(checkpoint)):
            warnings.warn(remark, PtecWarning, stacklevel=2)
    model.constants[metadata.TASK] = chosen.name
    model._recent |= model.constants.keys() - _FIRST_CONSTANTS - (_RUNNERS if chosen.name == "language" else set())
    return model


def recorded_choices(program: StrPath) -> dict[str, Any]:
    """The arguments of `load` that a file says it was made with."""
    constants = metadata.read(program)
    recorded = {"task": metadata.TASK, "max_batch": metadata.MAX_BATCH, "cache": metadata.CACHE}
    return {choice: constants[name][0] for choice, name in recorded.items() if constants.get(name)}
