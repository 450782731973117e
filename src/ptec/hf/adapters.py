"""A LoRA adapter, which peft saves in place of a whole model."""

import copy
import json
import os
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from ptec.errors import BadFileError, UnsupportedError
from ptec.hf import fetching

_SETTINGS = "adapter_config.json"
_WEIGHTS = "adapter_model.safetensors"
_HEADS = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}


class Adapter(NamedTuple):
    name: str
    base: str
    head: str | None  # How the name of its architecture ends, if it brings a head that the base may lack.

    def label_count(self) -> int | None:
        """An adapter's settings do not say, but the last layer of its head has a row for each."""
        from safetensors import safe_open

        path = fetching.find(self.name, _WEIGHTS)
        if path is None:
            return None
        with safe_open(path, "pt") as weights:
            layers = ("classifier", "score", "out_proj", "qa_outputs")
            last = [key for key in weights.keys() if key.endswith(tuple(f".{layer}.weight" for layer in layers))]  # noqa: SIM118
            return int(weights.get_slice(last[0]).get_shape()[0]) if last else None

    def merged(self, peft: Any, model: Any) -> tuple[Any, set[str]]:
        """The model with the adapter in its weights, and the names of those that the adapter replaces whole."""
        config = peft.PeftConfig.from_pretrained(self.name)
        adapted = peft.get_peft_model(model, config)
        report = adapted.load_adapter(self.name, "default", torch_device="cpu")
        if strays := [*report.unexpected_keys, *report.missing_keys]:  # peft goes on without them.
            raise BadFileError(f"The adapter {self.name} does not fit {self.base}: they differ in {strays[0]}.")
        mark = ".modules_to_save.default"
        replaced = {
            key.removeprefix("base_model.model.").replace(mark, "") for key in adapted.state_dict() if mark in key
        }
        _untie(adapted, peft.tuners.lora.LoraLayer)
        return adapted.merge_and_unload(), replaced


def _untie(adapted: Any, kind: Any) -> None:
    """Merging adds to a weight in place, which would also change the layers that share it, as a tied head does."""
    uses = Counter(weight.data_ptr() for _, weight in adapted.named_parameters(remove_duplicate=False))
    for layer in (module.get_base_layer() for module in adapted.modules() if isinstance(module, kind)):
        for name, weight in list(layer.named_parameters(recurse=False)):
            if uses[weight.data_ptr()] > 1:
                setattr(layer, name, copy.deepcopy(weight))


def find(name: str) -> Adapter | None:
    try:
        path = fetching.find(name, _SETTINGS)
    except fetching.NoAnswerError:  # A whole model may be in the cache. If not, its config.json reports the failure.
        return None
    if path is None:
        return None
    try:
        settings = dict(json.loads(Path(path).read_bytes()))
    except (ValueError, TypeError) as error:
        raise BadFileError(f"Cannot read the {_SETTINGS} of {name}: {error}.") from error
    if (kind := settings.get("peft_type")) != "LORA":
        raise UnsupportedError(f"{name} is an adapter of the kind {kind}. Only LoRA is merged with its base.")
    if not isinstance(base := settings.get("base_model_name_or_path"), str) or not base:
        raise BadFileError(f"{name} names no base model. Set base_model_name_or_path in its {_SETTINGS}.")
    return Adapter(name, os.path.expanduser(base), _HEADS.get(str(settings.get("task_type"))))
