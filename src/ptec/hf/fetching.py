"""Finding one of a model's files. That the Hub has no such file is an answer; that it cannot be reached is not."""

import os
from typing import Any

from ptec.errors import BadFileError


class NoAnswerError(BadFileError):
    """The file may well exist."""


def _status(error: BaseException | None) -> int | None:
    """The Hub's answer, if it gave one. Its client wraps most of them in another error."""
    while error is not None:
        response: Any = getattr(error, "response", None)
        if response is not None:
            return int(response.status_code)
        error = error.__cause__
    return None


def is_offline() -> bool:
    from huggingface_hub import constants

    return bool(constants.HF_HUB_OFFLINE)


def is_refused(error: NoAnswerError) -> bool:
    """As the Hub does for a private or gated model, and for a name that it does not know."""
    return _status(error) in (401, 403)


def find(model: str, name: str) -> str | None:
    """The path of the file, downloaded if need be. None if the model has no such file."""
    if os.path.isdir(model):
        path = os.path.join(model, name)
        return path if os.path.isfile(path) else None
    import huggingface_hub
    from huggingface_hub.errors import HFValidationError

    try:
        return str(huggingface_hub.hf_hub_download(model, name))
    except HFValidationError:  # No model can have that name.
        return None
    except Exception as error:  # Each of the Hub's answers, and each way not to get one, has its own class.
        was_missing = huggingface_hub.try_to_load_from_cache(model, name) is huggingface_hub._CACHED_NO_EXIST
        if was_missing or _status(error) == 404:
            return None
        raise NoAnswerError(f"Cannot get {name} of {model} from the Hugging Face Hub: {_cause(error)}.") from error


def _cause(error: Exception) -> str:
    if is_offline():
        return "it is not in the cache, and HF_HUB_OFFLINE is set. Unset that, or give the model's folder"
    if status := _status(error):
        return f"the Hub answered with status {status}. Try again, or give the model's folder"
    return f"the download failed ({type(error.__cause__ or error).__name__}). Check the connection, and try again"
