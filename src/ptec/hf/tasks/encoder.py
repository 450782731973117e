"""What the models without state have in common."""

import random
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.export import Dim

from ptec import frontend
from ptec.api.model import Model, Trial
from ptec.errors import BadFileError, PtecError
from ptec.hf import metadata, reference

Call = tuple[Tensor, ...]

_OUTPUTS = ("logits", "start_logits", "end_logits")


@contextmanager
def _symbolic_sizes(model: Any) -> Iterator[None]:
    """transformers' `torch_int` is meant to keep a size dynamic, but under export it fixes it."""
    with ExitStack() as patches:
        for name in {type(module).__module__ for module in model.modules()}:
            if hasattr(code := sys.modules.get(name), "torch_int"):
                patches.enter_context(mock.patch.object(code, "torch_int", torch.sym_int))
        yield


class Encoder(torch.nn.Module):
    """Gives the head's logits, or without a head the last hidden state."""

    method = "forward"

    def __init__(self, model: Any) -> None:
        super().__init__()
        if model._supports_sdpa:
            is_everywhere = all(getattr(part, "_supports_sdpa", True) for part in model.modules())
            model.set_attn_implementation("sdpa" if is_everywhere else {"": "sdpa"})  # Not in a backbone, then.
        model.config.use_cache = False
        self.model = model

    def run(self, **inputs: Tensor | None) -> list[Tensor]:
        result = self.model(**{name: x for name, x in inputs.items() if x is not None}, return_dict=True)
        return [result[name] for name in _OUTPUTS if name in result] or [result.last_hidden_state]

    def wanted(self, *call: Tensor) -> list[Tensor]:
        """By transformers' own code, where `forward` departs from it."""
        return list(self(*call))

    def trials(self, calls: list[Call]) -> list[Trial]:
        return [Trial(self.method, call, self.wanted(*call)) for call in calls]

    def exported(self, calls: list[Call], dims: Any = None) -> Model:
        """The first call is the example, and all are the trials."""
        with _symbolic_sizes(self.model):
            model = Model({self.method: frontend.export(self.eval(), calls[0], dynamic_shapes=dims)})
        model._trials = lambda recipe: reference.quantized(self, recipe).trials(calls)
        return model


def joined(*parts: Model) -> Model:
    """With the methods, constants and trials of them all."""
    model = Model({name: method for part in parts for name, method in part.methods.items()})
    model.constants = {name: constant for part in parts for name, constant in part.constants.items()}
    model._trials = lambda recipe: (trial for part in parts if part._trials for trial in part._trials(recipe))
    return model


def axes(**ranges: tuple[int, int]) -> dict[int, Any]:
    """The dynamic shape of an input, from the least and the largest size of each of its first axes."""
    return {
        at: Dim(name, min=least, max=most) for at, (name, (least, most)) in enumerate(ranges.items()) if least < most
    }


def label_constants(config: Any) -> dict[str, Any]:
    """The scores are those of transformers' pipelines."""
    kind = getattr(config, "problem_type", None)
    is_independent = kind == "multi_label_classification" or config.num_labels == 1
    return {
        metadata.LABELS: labels(config.id2label),
        metadata.ACTIVATION: "none" if kind == "regression" else "sigmoid" if is_independent else "softmax",
    }


def labels(names: Mapping[int, str]) -> list[str]:
    return [str(names.get(at, f"LABEL_{at}")) for at in range(len(names))]


def needed(tool: Any, kind: str, path: Path) -> Any:
    """The tokenizer or processor with which a sample is read."""
    if tool is None:
        raise PtecError(f"Cannot make inputs from {path}: the model has no {kind}. Give tensors instead.")
    return tool


def token_ids(tokenizer: Any, path: Path, max_length: int) -> Iterator[Tensor]:
    """Of each line of a file of samples, from all over it, cut to what the model takes."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise BadFileError(f"Cannot read {path} as UTF-8 text. Give a file with one sample on each line.") from error
    random.Random(0).shuffle(lines)
    for line in filter(str.strip, lines):
        yield torch.tensor(
            [needed(tokenizer, "tokenizer", path)(line, truncation=True, max_length=max_length).input_ids]
        )
