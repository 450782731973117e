"""What the models without state have in common."""

from typing import Any

import torch
from torch import Tensor

from ptec import frontend
from ptec.api.model import Model, Trial
from ptec.hf import reference

_OUTPUTS = ("logits", "start_logits", "end_logits")


class Encoder(torch.nn.Module):
    """Gives the head's logits, or without a head the last hidden state."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        if model._supports_sdpa:
            model.set_attn_implementation("sdpa")
        model.config.use_cache = False
        self.model = model

    def run(self, **inputs: Tensor | None) -> list[Tensor]:
        result = self.model(**{name: x for name, x in inputs.items() if x is not None}, return_dict=True)
        return [result[name] for name in _OUTPUTS if name in result] or [result.last_hidden_state]

    def trials(self, calls: list[tuple[Tensor, ...]]) -> list[Trial]:
        return [Trial("forward", call, self(*call)) for call in calls]

    def exported(self, calls: list[tuple[Tensor, ...]], dims: Any = None) -> Model:
        """The first call is the example, and all are the trials."""
        model = Model(frontend.export(self.eval(), calls[0], dynamic_shapes=dims))
        model._trials = lambda recipe: reference.quantized(self, recipe).trials(calls)
        return model
