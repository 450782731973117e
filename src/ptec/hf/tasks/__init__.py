"""The tasks, and telling from a configuration which of them a model is for."""

from typing import Any

from ptec.hf.tasks import clip, detection, embeddings, image, language, seq2seq, sound, speaking, text, vision_language
from ptec.hf.tasks.task import Task, refusal

# The first that knows the architecture takes it. The name of a bare encoder says the least, so text comes last.
_IN_ORDER = (
    language.TASK,
    vision_language.TASK,
    seq2seq.SPEECH,
    seq2seq.TEXT,
    sound.CTC,
    sound.CLASSIFIER,
    speaking.TASK,
    image.TASK,
    detection.TASK,
    clip.TASK,
    embeddings.TASK,
    text.FILL_MASK,
    text.TASK,
)
TASKS = {task.name: task for task in _IN_ORDER}


def identify(name: str, config: Any, asked: Task | None) -> tuple[Task, str]:
    """The task, and the class of transformers that loads the model for it."""
    architecture = next(iter(config.architectures or ()), "")
    if asked:
        attempts = [(asked, architecture), (asked, asked.plain_architecture)]
    else:
        attempts = [(task, architecture) for task in TASKS.values() if not task.only_if_named]
    for task, taken_as in attempts:
        if auto_class := task.auto_class(config, taken_as):
            return task, auto_class
    raise refusal(name, f"is a {architecture}" if architecture else "names no architecture in its config.json")
