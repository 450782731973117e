"""The eager model that a quantized file is compared with: torchao's layers, wherever the compiler quantizes.

The compiler goes by what is done with a parameter, not by the class that holds it, and so does this.
"""

import copy
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from ptec.hf import hub
from ptec.recipes import NARROWEST_TABLE, Recipe

_Module = TypeVar("_Module", bound=nn.Module)


def _config(layer: nn.Linear | nn.Embedding, recipe: Recipe) -> Any:
    torchao = hub.require("torchao.quantization")
    bits, group, _ = recipe.format_for(layer.weight.shape[1])
    codes = getattr(torch, f"int{bits}")
    granularity, scales = (torchao.PerGroup(group), torch.bfloat16) if group else (torchao.PerAxis(0), None)
    if isinstance(layer, nn.Embedding):
        return torchao.IntxWeightOnlyConfig(codes, granularity, scale_dtype=scales)
    return torchao.Int8DynamicActivationIntxWeightConfig(codes, granularity, weight_scale_dtype=scales)


class _Quantizing(TorchDispatchMode):
    """Each product with a parameter, or with a view of one, and each lookup in it, goes through torchao."""

    def __init__(self, model: nn.Module, recipe: Recipe) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._recipe, self._is_active = recipe, False
        self._storages = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
        self._layers: dict[tuple[Any, ...], nn.Module] = {}

    def around(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(forward)
        def run(*args: Any, **kwargs: Any) -> Any:
            if self._is_active:
                return forward(*args, **kwargs)
            self._is_active = True
            try:
                with self:
                    return forward(*args, **kwargs)
            finally:
                self._is_active = False

        return run

    def _is_learned(self, weight: Tensor) -> bool:
        return weight.numel() > 0 and weight.untyped_storage().data_ptr() in self._storages

    def _through(self, kind: type[nn.Linear | nn.Embedding], matrix: Tensor, x: Tensor) -> Tensor:
        key = kind, matrix.data_ptr(), matrix.shape, matrix.stride()
        if key not in self._layers:
            layer = nn.Linear(1, 1, False, "meta") if kind is nn.Linear else nn.Embedding(1, 1, device="meta")
            layer.weight = nn.Parameter(matrix.detach().contiguous(), requires_grad=False)
            hub.require("torchao.quantization").quantize_(layer, _config(layer, self._recipe), lambda *_: True)
            self._layers[key] = layer
        result: Tensor = self._layers[key](x)
        return result

    def _product(self, x: Tensor, y: Tensor) -> Tensor:
        return self._through(nn.Linear, y.T, x) if x.numel() else x @ y

    def _grouped(self, x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
        """A mixture of experts: each run of rows has its own matrix."""
        *runs, rest = x.tensor_split(ends.tolist())
        return torch.cat([*map(self._product, runs, matrices), rest.new_zeros(len(rest), matrices.shape[2])])

    def _quantized(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        """None for a call that stays float."""
        match name, args:
            case "mm", (x, y) if self._is_learned(y):
                return self._product(x, y)
            case "addmm", (bias, x, y) if self._is_learned(y):
                result: Tensor = kwargs.get("beta", 1) * bias + kwargs.get("alpha", 1) * self._product(x, y)
                return result
            case "bmm", (x, y) if self._is_learned(y) and (len(y) == 1 or y.stride(0) == 0):
                return self._product(x, y[0])
            case "_grouped_mm" | "grouped_mm_fallback", (x, y, ends) if self._is_learned(y) and x.ndim == 2:
                return self._grouped(x, y, ends)
            case ("embedding", (table, index, *_)) | ("index_select", (table, 0, index)) | ("index", (table, [index])):
                is_table = table.ndim == 2 and table.shape[1] >= NARROWEST_TABLE and self._is_learned(table)
                if is_table and index.dtype in (torch.int32, torch.int64):
                    return self._through(nn.Embedding, table, index.where(index >= 0, index + len(table)))
        return None

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.is_inference_mode_enabled():  # A linear layer then arrives whole, and not as a product.
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        result = self._quantized(func.overloadpacket.__name__, args, kwargs)
        return func(*args, **kwargs) if result is None else result


def quantized(model: _Module, recipe: Recipe | None) -> _Module:
    """With a recipe, a copy that has the same tensors."""
    if recipe is None or recipe.calibrates:  # No eager model has those codes, so the float one is the reference.
        return model
    model = copy.deepcopy(model, {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())})
    quantizing = _Quantizing(model, recipe)
    for module in model.modules():  # A task may call any of them.
        module.forward = quantizing.around(module.forward)
    return model
