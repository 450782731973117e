"""What `ptec run` does with text, an image or a clip. Each use calls a file as an app would."""

from ptec.errors import PtecError
from ptec.hf import metadata
from ptec.hf.uses import language, seq2seq, sound, text, vision, vision_language
from ptec.hf.uses.use import Answer, Request, Use

__all__ = ["Request", "answer"]

# By the task that a file records.
_USES: dict[str, Use] = {
    "language": language.USE,
    "image-text-to-text": vision_language.USE,
    "speech-to-text": seq2seq.SPEECH,
    "text-to-text": seq2seq.TEXT,
    "ctc": sound.CTC,
    "audio": sound.CLASSIFIER,
    "text-to-speech": sound.SPEAKING,
    "image": vision.CLASSIFIER,
    "detection": vision.DETECTION,
    "clip": vision.CLIP,
    "embeddings": text.EMBEDDINGS,
    "fill-mask": text.FILL_MASK,
    "text": text.BY_HEAD,
}
_ALWAYS_TAKEN = ("file", "weights", "tokenizer", "seed", "show_step")


def _flag(field: str) -> str:
    return f"--{field.replace('_', '-')}"


def _task_of(request: Request) -> str:
    """A language model's file may come from another compiler, which records no task."""
    [task] = metadata.read(request.file).get(metadata.TASK) or ["language" if request.prompt else None]
    if task not in _USES:
        raise PtecError(
            f"{request.file} does not say how to prepare its inputs. Make it with `ptec compile hf:NAME`, "
            "or give tensors with --input."
        )
    return str(task)


def answer(request: Request) -> Answer:
    task = _task_of(request)
    use = _USES[task]
    given = [name for name, default in Request._field_defaults.items() if getattr(request, name) != default]
    if not set(use.needs) <= set(given):
        raise PtecError(f"{request.file} is for the task {task}, which needs {' and '.join(map(_flag, use.needs))}.")
    if idle := [name for name in given if name not in (*use.needs, *use.takes, *_ALWAYS_TAKEN)]:
        raise PtecError(f"{_flag(idle[0])} does not go with {request.file}, which is for the task {task}.")
    return use.run(request)
