"""What TorchScript's own operations are in Python, and the functions that the translated source calls."""

from functools import reduce
from typing import Any, NoReturn

import torch
from torch._ops import OpOverload
from torch.fx.experimental.symbolic_shapes import sym_eq

from ptec.errors import ExportError

# TorchScript spells these as numbers.
_CODED: dict[str, dict[int, Any]] = {
    "ScalarType": dict(enumerate((
        torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.float32, torch.float64,
        torch.complex32, torch.complex64, torch.complex128, torch.bool, torch.qint8, torch.quint8, torch.qint32,
        torch.bfloat16,
    ))),
    "Layout": {0: torch.strided, 1: torch.sparse_coo},
    "MemoryFormat": dict(enumerate((
        torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d,
    ))),
}  # fmt: skip
_CODES = {value: code for table in _CODED.values() for code, value in table.items()}

_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "remainder": "%", "eq": "==", "ne": "!=",
    "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "__and__": "&", "__or__": "|", "__xor__": "^", "__lshift__": "<<",
    "__rshift__": ">>", "__is__": "is", "__isnot__": "is not",
}  # fmt: skip
_METHODS = ("append", "extend", "insert", "pop", "remove", "clear", "reverse", "update", "setdefault", "get", "copy")

# Templates for the operations that have no kernel, by name or by overload. `{all}` is every operand, and `{rest}`
# all but the first. Any other such operation is left to TorchScript, which fixes a dynamic size that it is given.
WITHOUT_KERNEL = {
    **{f"aten::{name}": f"{{0}} {sign} {{1}}" for name, sign in _INFIX.items()},
    **{f"aten::{name}": f"{{0}}.{name}({{rest}})" for name in _METHODS},
    **{f"aten::{name}": f"list({{0}}.{name}())" for name in ("keys", "values", "items")},
    **{f"aten::{name}": f"math.{name}({{0}})" for name in ("ceil", "floor")},
    **{f"aten::{name}": "script.number({0})" for name in ("ScalarImplicit", "IntImplicit")},
    **{f"aten::{name}": "torch.sym_float(script.number({0}))" for name in ("Float", "FloatImplicit")},
    **{f"prim::{name}": f"script.extreme(torch.sym_{name}, {{all}})" for name in ("min", "max")},
    **{f"aten::{name}": f"script.{name}({{all}})" for name in ("tensor", "as_tensor")},
    "aten::Int": "torch.sym_int(script.number({0}))",
    "aten::Bool": "script.truth({0})",
    "aten::eq.int_list": "script.are_equal({0}, {1})",
    "aten::ne.int_list": "torch.sym_not(script.are_equal({0}, {1}))",
    "aten::__not__": "not {0}",
    "aten::neg": "-{0}",
    "prim::abs": "abs({0})",
    "aten::pow": "torch.sym_float({0}) ** {1}",
    "aten::pow.int_to_int": "{0} ** {1}",
    "aten::sqrt": "torch.sym_sqrt(torch.sym_float({0}))",
    "aten::log": "script.of_float(torch.log, {all})",
    "aten::exp": "script.of_float(torch.exp, {all})",
    "aten::round": "torch.sym_float(round({0}))",
    "aten::sum": "sum({0})",
    "aten::any": "any({0})",
    "aten::all": "all({0})",
    "aten::len": "len({0})",
    "aten::len.Tensor": "{0}.shape[0]",
    "aten::list": "list({0})",
    "aten::dict": "dict({all})",
    "aten::str": "str({0})",
    "aten::format": "{0}.format({rest})",
    "aten::add_": "{0}.__iadd__({1})",
    "aten::__getitem__": "{0}[{1}]",
    "aten::_set_item": "script.set_item({all})",
    "aten::Delete": "{0}.__delitem__({1})",
    "aten::__contains__": "{1} in {0}",
    "aten::slice": "{0}[{1}:{2}:{3}]",
    "aten::__range_length": "torch.sym_max(-(({0} - {1}) // {2}), 0)",
    "aten::__derive_index": "{1} + {0} * {2}",
    "aten::index": "{0}.index({1})",
    "aten::index.Tensor_hacked_twin": "torch.ops.aten.index.Tensor({all})",
    "aten::is_scripting": "True",
    "aten::has_torch_function": "True",  # As while exporting, so that PyTorch's layers leave their fused kernels.
    "aten::warn": "None",
    "prim::Print": "None",
    "prim::data": "{0}.detach()",
    "prim::dtype": "script.code_of({0}.dtype)",
    "prim::layout": "script.code_of({0}.layout)",
    "prim::shape": "list({0}.shape)",
    **{f"prim::{name}": f"{{0}}.{name}" for name in ("device", "requires_grad", "is_cuda", "is_cpu", "is_nested")},
    "prim::NumToTensor": "script.boxed({0})",
    "prim::TupleIndex": "{0}[{1}]",
    "prim::ListConstruct": "[{all}]",
    "prim::ModuleContainerIndex": "script.child({all})",
    "prim::CreateObject": "types.SimpleNamespace()",
    "prim::EnumValue": "{0}.value",
    "prim::EnumName": "{0}.name",
    "prim::tolist": "{0}.tolist()",
    "prim::unchecked_cast": "{0}",
    "prim::unchecked_unwrap_optional": "{0}",
    "aten::_unwrap_optional": "{0}",
}

# Operators that would fix a dynamic size, that export knows under another name, or that take a list that a loop grew.
IN_ANY_CASE = {
    "aten::size": "list({0}.shape)",
    "aten::size.int": "{0}.size({1})",
    "aten::dim": "{0}.dim()",
    "aten::numel": "{0}.numel()",
    "aten::item": "{0}.item()",
    **{f"aten::{name}": f"torch.{name}({{all}})" for name in ("stack", "cat", "concat", "hstack", "vstack")},
    "aten::_convolution": "torch.convolution({0}, {1}, {2}, {3}, {4}, {5}, {6}, {7}, {8})",
    "aten::_pack_padded_sequence": "torch._pack_padded_sequence({all})",
    "aten::_pad_packed_sequence": "torch._pad_packed_sequence({all})",
    "aten::_native_multi_head_attention": "fused.attention({all})",
    "aten::_transformer_encoder_layer_fwd": "fused.encoder_layer({all})",
    "aten::pad_sequence": "torch._C._nn.pad_sequence({all})",
}


def coded_kind(argument: torch.Argument) -> str | None:
    return next((kind for kind in _CODED if kind in str(argument.real_type)), None)


def decoded(kind: str, code: int | None) -> Any:
    return None if code is None else _CODED[kind][code]


def code_of(value: Any) -> Any:
    return _CODES[value] if isinstance(value, torch.dtype | torch.layout | torch.memory_format) else value


def number(x: Any) -> Any:
    if isinstance(x, str):
        return float(x)
    return x.item() if isinstance(x, torch.Tensor) else x


def truth(x: Any) -> Any:
    return x.bool().item() if isinstance(x, torch.Tensor) else x != 0


def are_equal(a: list[Any], b: list[Any]) -> Any:
    return sym_eq(list(a), list(b))


def boxed(x: Any) -> torch.Tensor:
    kinds = {torch.bool: (bool, torch.SymBool), torch.int64: (int, torch.SymInt)}
    return torch.scalar_tensor(x, dtype=next((d for d, kind in kinds.items() if isinstance(x, kind)), torch.float64))


def of_float(function: Any, x: Any, *base: Any) -> Any:
    if isinstance(x, int | float):
        name = function.__name__
        return getattr(torch.ops.aten, name)(x, *base)
    result = function(torch.scalar_tensor(x, dtype=torch.float64)).item()
    return result / of_float(function, *base) if base else result


def extreme(choose: Any, *operands: Any) -> Any:
    if len(operands) == 2 and isinstance(operands[0], list):
        return (max if choose is torch.sym_max else min)(*operands)
    return reduce(choose, operands if len(operands) == 2 else operands[0])


def tensor(data: Any, dtype: int | None, device: Any, *_: Any) -> torch.Tensor:
    return torch.tensor(data, dtype=decoded("ScalarType", dtype), device=device)


def as_tensor(data: Any, dtype: int | None, device: Any) -> torch.Tensor:
    return torch.as_tensor(data, dtype=decoded("ScalarType", dtype), device=device)


def set_item(container: Any, key: Any, value: Any) -> Any:
    container[key] = value
    return container


def child(container: torch.nn.Module, key: Any) -> Any:
    return container._modules[key] if isinstance(key, str) else list(container._modules.values())[key]


def has_kernel(op: OpOverload) -> bool:
    return torch._C._dispatch_has_kernel(op._name)


def refuse(what: str) -> NoReturn:
    raise ExportError(f"TorchScript's {what} cannot be compiled. Export the Python module that it was made from.")
