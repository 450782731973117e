"""Methods that take nothing and return constants, which is how a file carries metadata."""

from typing import Any

import torch
from torch.utils import _pytree as pytree

from ptec.errors import PtecError
from ptec.ir import Function, Output, Value
from ptec.ops import Weight


def constant_method(name: str, constant: Any) -> Function:
    function = Function(name)
    results: list[Value] = []
    for leaf in pytree.tree_leaves(constant):
        if isinstance(leaf, torch.Tensor):
            weight = Weight.of(leaf.detach().clone())
            function.outputs.append(Output(len(results)))
            results.append(Value(weight.type, weight=weight))
        elif leaf is None or isinstance(leaf, bool | float | str) or (isinstance(leaf, int) and leaf.bit_length() < 64):
            function.outputs.append(Output(None, leaf))
        else:
            raise PtecError(f"The constant method {name!r} holds {leaf!r}. Use tensors, numbers, strings or None.")
    function.body.end.set_inputs(results)
    return function
