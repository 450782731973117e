"""Continuing a prompt."""

from ptec.hf.generation import generate
from ptec.hf.uses.use import Answer, Request, Use


def _continued(request: Request) -> Answer:
    settings = ("tokenizer", "weights", "max_new_tokens", "temperature", "seed", "chat")
    return Answer(generate(request.file, request.only_prompt(), **{name: getattr(request, name) for name in settings}))


USE = Use(_continued, needs=("prompt",), takes=("chat", "max_new_tokens", "temperature"))
