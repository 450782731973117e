"""The eager model that a quantized file is compared with: torchao's, configured as the compiler quantizes."""

import copy
from typing import Any, TypeVar

import torch
from torch import nn

from ptec.hf import hub
from ptec.recipes import NARROWEST_TABLE, Recipe

_Module = TypeVar("_Module", bound=nn.Module)


def _use_linear_layers(model: nn.Module) -> None:
    """GPT-2's Conv1D is a linear layer with its weight transposed, which torchao does not know."""
    transposed = hub.require("transformers.pytorch_utils").Conv1D
    for name, layer in list(model.named_modules()):
        if isinstance(layer, transposed):
            linear = nn.Linear(layer.nx, layer.nf, device="meta")
            linear.weight, linear.bias = nn.Parameter(layer.weight.T.contiguous(), requires_grad=False), layer.bias
            model.set_submodule(name, linear)


def _config(layer: nn.Linear | nn.Embedding, recipe: Recipe) -> Any:
    torchao = hub.require("torchao.quantization")
    bits, group, _ = recipe.format_for(layer.weight.shape[1])
    codes = getattr(torch, f"int{bits}")
    granularity, scales = (torchao.PerGroup(group), torch.bfloat16) if group else (torchao.PerAxis(0), None)
    if isinstance(layer, nn.Embedding):
        return torchao.IntxWeightOnlyConfig(codes, granularity, scale_dtype=scales)
    return torchao.Int8DynamicActivationIntxWeightConfig(codes, granularity, weight_scale_dtype=scales)


def _quantize(layer: nn.Linear | nn.Embedding, recipe: Recipe) -> None:
    """torchao's weights serve only their layer's own call. Code that reads one in another way gets its floats."""
    twin = copy.copy(layer)
    twin._parameters = dict(layer._parameters)
    hub.require("torchao.quantization").quantize_(twin, _config(layer, recipe), lambda *_: True)
    members: dict[str, Any] = {"weight": property(lambda _: twin.weight.dequantize())}
    if type(layer).forward in (nn.Linear.forward, nn.Embedding.forward):
        members["forward"] = staticmethod(twin.forward)
    layer.__class__ = type(type(layer).__name__, (type(layer),), members)


def quantized(model: _Module, recipe: Recipe | None) -> _Module:
    """With a recipe, a copy. It starts with the same tensors, since quantizing replaces them and changes none."""
    if recipe is None or recipe.calibrates:  # No eager model has those codes, so the float one is the reference.
        return model
    model = copy.deepcopy(model, {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())})
    _use_linear_layers(model)
    for layer in list(model.modules()):
        if isinstance(layer, nn.Linear) or (isinstance(layer, nn.Embedding) and layer.embedding_dim >= NARROWEST_TABLE):
            _quantize(layer, recipe)
    return model
