"""A user's own `torch.library` operator, passed through to its out variant."""

from typing import Any

from torch._ops import OpOverload

from ptec.dtypes import DType
from ptec.errors import UnsupportedError
from ptec.target import Kernel, Parameter, Target

_TYPE_NAMES = {"number": "Scalar", "SymInt": "int"}


def _type_name(type: Any) -> str:
    suffix = {"OptionalType": "?", "ListType": "[]"}.get(type.kind())
    return _type_name(type.getElementType()) + suffix if suffix else _TYPE_NAMES.get(str(type), str(type))


def _parameters(op: OpOverload, outs: bool) -> tuple[Parameter, ...]:
    return tuple(Parameter(a.name, _type_name(a.real_type)) for a in op._schema.arguments if a.is_out == outs)


def _out_overload(op: OpOverload) -> OpOverload | None:
    packet, parameters = op.overloadpacket, _parameters(op, outs=False)
    overloads = (getattr(packet, name) for name in packet.overloads())
    return next((x for x in overloads if _parameters(x, outs=True) and _parameters(x, outs=False) == parameters), None)


def has_out_variant(op: OpOverload) -> bool:
    """If so, the app has a kernel of its own for it, and nothing else stands in for that."""
    return _out_overload(op) is not None


def out_variant(op: OpOverload, target: Target) -> Kernel:
    overload = _out_overload(op)
    if overload is None:
        raise UnsupportedError(f"it has no out variant; define {op._schema.name}.out, and register it with the runtime")
    name, parameters, outs = overload.name(), _parameters(op, outs=False), _parameters(overload, outs=True)
    if not target.selects(name):
        raise UnsupportedError(f"{name} is not in the list of the target's operators")
    dtypes = {parameter.name: frozenset(DType) for parameter in parameters + outs}
    return target.kernel(name) or Kernel(name, parameters, outs, "custom", target.release, None, dtypes, ())
