"""Telling from a configuration what a model is for."""

from enum import Enum, auto
from typing import Any

from ptec.errors import UnsupportedError


class Task(Enum):
    LANGUAGE = auto()
    TEXT = auto()
    IMAGE = auto()


# By the end of an architecture's name. A masked language model is published to be used as a bare encoder.
_HEADS = {
    "ForMaskedLM": (Task.TEXT, "AutoModel"),
    "ForPreTraining": (Task.TEXT, "AutoModel"),
    "ForSequenceClassification": (Task.TEXT, "AutoModelForSequenceClassification"),
    "ForTokenClassification": (Task.TEXT, "AutoModelForTokenClassification"),
    "ForQuestionAnswering": (Task.TEXT, "AutoModelForQuestionAnswering"),
    "ForImageClassification": (Task.IMAGE, "AutoModelForImageClassification"),
    "ForCausalLM": (Task.LANGUAGE, "AutoModelForCausalLM"),
    "LMHeadModel": (Task.LANGUAGE, "AutoModelForCausalLM"),
    "Model": (Task.TEXT, "AutoModel"),
}


def refusal(name: str, cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"hf: takes text encoders, image classifiers and causal language models, but {name} {cause}. Load it in Python "
        "and call ptec.compile(model, example_inputs, dynamic_shapes=...)."
    )


def identify(name: str, config: Any) -> tuple[Task, str]:
    """The task, and the class of transformers that loads the model for it."""
    from transformers.models.auto import modeling_auto as registry

    kind, causal = config.model_type, registry.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    architecture = next(iter(config.architectures or ()), "")
    task, auto_class = next((head for end, head in _HEADS.items() if architecture.endswith(end)), (None, ""))
    if architecture == causal.get(kind):  # Such as one that can also see images, of which we take the text.
        task, auto_class = _HEADS["ForCausalLM"]
    is_remote = auto_class in getattr(config, "auto_map", {})
    reads_text = is_remote or kind in causal or kind in registry.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if task is None or getattr(config, "is_encoder_decoder", False) or (task is Task.TEXT and not reads_text):
        raise refusal(name, f"is a {architecture}" if architecture else "names no architecture in its config.json")
    return task, auto_class
