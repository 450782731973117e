"""Tensor subclasses that wrap plain tensors, which is how torchao's `quantize_` leaves weights in the state dict."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from ptec.errors import UnsupportedError


@dataclass(eq=False)
class Wrapper:
    """Stands for such a tensor. The graph takes it apart before it computes anything."""

    kind: str
    parts: dict[str, Any]

    def lower(self, op: OpOverload, args: Any) -> Any:
        if op._schema.name == "export::access_subclass_inner_tensor":
            return self.parts[args[1]]
        if op._schema.name == "aten::_assert_tensor_metadata":
            return None
        raise UnsupportedError(f"it is applied to a whole {self.kind}; call run_decompositions({{}}) on the export")


def unwrapped(name: str, tensor: Any, plain: Callable[[str, Any], Any]) -> Any:
    """`plain(name, tensor)`, or a Wrapper of that for each tensor inside."""
    if not isinstance(tensor, torch.Tensor) or not is_traceable_wrapper_subclass(tensor):
        return plain(name, tensor)
    parts = {part: unwrapped(f"{name}.{part}", getattr(tensor, part), plain) for part in tensor.__tensor_flatten__()[0]}
    return Wrapper(type(tensor).__name__, parts)
