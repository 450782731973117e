"""What a use of a compiled file takes and gives."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from ptec.errors import PtecError


class Request(NamedTuple):
    """The fields are named as the flags of `ptec run`."""

    file: Path
    weights: Path | None = None
    tokenizer: Path | None = None
    prompt: tuple[str, ...] = ()
    context: tuple[str, ...] = ()
    image: Path | None = None
    audio: Path | None = None
    output: Path | None = None
    language: str | None = None
    threshold: float | None = None
    chat: bool = False
    max_new_tokens: int | None = None
    temperature: float = 0.0
    seed: int | None = None
    show_step: Callable[[str], None] = lambda _step: None

    def only_prompt(self) -> str:
        if len(self.prompt) != 1:
            raise PtecError(f"{self.file} takes one --prompt, not {len(self.prompt)}.")
        return self.prompt[0]


class Answer(NamedTuple):
    pieces: Iterable[str]  # Of the text for a person, printed as they come.
    data: dict[str, Any] | None = None  # For a script. By default, that text under "text".


class Use(NamedTuple):
    run: Callable[[Request], Answer]
    needs: tuple[str, ...]  # Fields of the request.
    takes: tuple[str, ...] = ()  # Those that it may also have. Any other is refused.
