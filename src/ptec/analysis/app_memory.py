"""The memory that an app gives a method beside its arenas, by replaying what the runtime allocates.

The sizes of the runtime's objects are those of a 64-bit build. None is larger on a 32-bit one.
"""

from collections.abc import Iterator
from typing import NamedTuple

from ptec.analysis.accesses import rebound_tensors
from ptec.pte import model
from ptec.pte.delegates import XNNPACK
from ptec.pte.model import DelegateCall, EValue, KernelCall, Method, Tensor
from ptec.pte.schema import MAX_RANK

_POINTER = 8
_SPAN = 16
_EVALUE = 16
_TENSOR_IMPL = 64
_TENSOR_META = 24
_BOXED_LIST = 24
_EXTERNAL_CONSTANT = 48
_MERGED_DATA_MAP = 24
_DELEGATE = 56
_COMPILE_SPEC = 24
_XNNPACK_EXECUTOR = 296
_CHAIN = 32
_TOPK_ENTRY = 16
_BYTES_PER_ITEM = {model.IntList: 16, model.TensorList: 16, model.OptionalTensorList: 24}


class _Request(NamedTuple):
    size: int
    alignment: int = _POINTER


def _value_requests(value: EValue) -> Iterator[_Request]:
    if isinstance(value, Tensor):
        rank = len(value.sizes)
        if value.dynamic:
            yield _Request(4 * rank, 4)  # Sizes.
            yield _Request(rank, 1)  # Dim order.
        yield _Request(4 * rank, 4)  # Strides.
        yield _Request(_TENSOR_IMPL)
    elif isinstance(value, model.IntList | model.TensorList | model.OptionalTensorList):
        yield _Request(_BYTES_PER_ITEM[type(value)] * len(value.items) + _BOXED_LIST)
    elif isinstance(value, str | model.BoolList | model.DoubleList):
        yield _Request(_SPAN)


def _requests(method: Method) -> Iterator[_Request]:
    yield _Request(_EVALUE * len(method.values))
    yield _Request(len(method.inputs), 1)
    if external := sum(isinstance(x, Tensor) and x.external for x in method.values):
        yield _Request(_EXTERNAL_CONSTANT * external)
    for value in method.values:
        yield from _value_requests(value)
    yield _Request(_MERGED_DATA_MAP)  # Only with a `.ptd` file, but the app may give one to any program.
    for delegate in method.delegates:
        yield _Request(_DELEGATE + _COMPILE_SPEC * len(delegate.compile_specs))
        if delegate.backend == XNNPACK:
            yield _Request(_XNNPACK_EXECUTOR)
    yield _Request(_CHAIN + (_POINTER + _SPAN) * len(method.instructions))
    yield _Request(_POINTER * sum(len(x.args) for x in method.instructions if isinstance(x, KernelCall | DelegateCall)))


def method_allocator(method: Method) -> int:
    """For the runtime's own objects, given a temporary allocator of the size below."""
    end = 0
    for size, alignment in _requests(method):
        end += -end % alignment + size
    return end


def _topk_queue(method: Method, call: KernelCall) -> int:
    """One entry for each element along the axis."""
    operands = [method.values[index] for index in call.args]
    match operands:
        case [Tensor(sizes=sizes), _, int(axis), *_] if -len(sizes) <= axis < len(sizes):
            return _TOPK_ENTRY * sizes[axis]
    return _TOPK_ENTRY


def temporary_allocator(method: Method) -> int:
    """For one instruction at a time: to find its kernel as the method loads, and for the kernel's scratch space."""
    calls = [call for call in method.instructions if isinstance(call, KernelCall)]
    lookups = [(_TENSOR_META + MAX_RANK) * len(call.args) for call in calls]
    queues = [_topk_queue(method, call) for call in calls if call.operator == "aten::topk.values"]
    return max(lookups + queues, default=0)


def unplanned(method: Method) -> int:
    """For the inputs, outputs and state that have no place in an arena, at their largest."""
    ends = {*method.inputs, *method.outputs}
    views = rebound_tensors(method) - {*method.inputs}
    tensors = {index: x for index, x in enumerate(method.values) if isinstance(x, Tensor) and index not in views}
    wanted = [x for index, x in tensors.items() if index in ends or x.name]
    return sum(x.nbytes for x in wanted if not (x.allocation or x.data or x.external))
