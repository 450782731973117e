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


def out_variant(op: OpOverload, target: Target) -> Kernel:
    packet, parameters = op.overloadpacket, _parameters(op, outs=False)
    for overload in packet.overloads():
        candidate = getattr(packet, overload)
        if (outs := _parameters(candidate, outs=True)) and _parameters(candidate, outs=False) == parameters:
            name = candidate.name()
            if not target.selects(name):
                raise UnsupportedError(f"{name} is not in the list of the target's operators")
            dtypes = {parameter.name: frozenset(DType) for parameter in parameters + outs}
            return target.kernel(name) or Kernel(name, parameters, outs, "custom", target.release, None, dtypes, ())
    raise UnsupportedError(f"it has no out variant; define {op._schema.name}.out, and register it with the runtime")
