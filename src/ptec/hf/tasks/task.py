"""What a task is, and what several of them need."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ptec.api.model import Model
from ptec.errors import ShapeError, UnsupportedError
from ptec.hf.hub import Checkpoint


class Options(NamedTuple):
    """What the user chose. Each is None unless it was given."""

    max_length: int | None = None
    max_batch: int | None = None
    cache: str | None = None


class Task(NamedTuple):
    name: str
    # From a configuration and an architecture's name: the class that loads the model, or None if not for this task.
    auto_class: Callable[[Any, str], str | None]
    build: Callable[[Checkpoint, str, Options], Model]  # With that class.
    plain_architecture: str  # What a model of another architecture is taken as, if the user names this task.
    options: tuple[str, ...] = ("max_length",)  # Those that mean something for it. The others are refused.
    only_if_named: bool = False
    remark: Callable[[Checkpoint], str | None] = lambda _checkpoint: None  # For a user who did not name the task.


def refusal(name: str, cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"hf: has no recipe for {name}, which {cause}. Load it in Python "
        "and call ptec.compile(model, example_inputs, dynamic_shapes=...)."
    )


def _positions(model: Any) -> int | None:
    """How many tokens the model was made for."""
    count: int | None = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if not count or count < 0:  # XLNet says -1 for no limit.
        return None
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)  # RoBERTa and its kin count positions from after this.
    return count - padding - 1 if padding is not None else count


def length_of(name: str, model: Any, asked: int | None, default: int) -> int:
    most = _positions(model)
    if asked and most and asked > most:
        raise ShapeError(f"{name} has only {most} positions. Give a --max-length of at most that, not {asked}.")
    return asked or min(default, most or default)
