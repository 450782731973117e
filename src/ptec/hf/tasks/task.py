"""What a task is, and what several of them need."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ptec.api.model import Model
from ptec.errors import ShapeError, UnsupportedError
from ptec.hf.hub import Checkpoint


class Task(NamedTuple):
    name: str
    # From a configuration and an architecture's name: the class that loads the model, or None if not for this task.
    auto_class: Callable[[Any, str], str | None]
    build: Callable[[Checkpoint, str, int | None], Model]  # With that class, and the maximum length if one is given.
    plain_architecture: str  # What a model of another architecture is taken as, if the user names this task.


def refusal(name: str, cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"hf: takes text encoders, image classifiers and causal language models, but {name} {cause}. Load it in Python "
        "and call ptec.compile(model, example_inputs, dynamic_shapes=...)."
    )


def _positions(model: Any) -> int | None:
    """How many tokens the model was made for."""
    count: int | None = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)  # RoBERTa and its kin count positions from after this.
    return count - padding - 1 if count and padding is not None else count


def length_of(name: str, model: Any, asked: int | None, default: int) -> int:
    most = _positions(model)
    if asked and most and asked > most:
        raise ShapeError(f"{name} has only {most} positions. Give a --max-length of at most that, not {asked}.")
    return asked or min(default, most or default)
