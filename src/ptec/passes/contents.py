"""What each float tensor may hold: its range, and the special values that the graph itself can put there.

A method's inputs are taken to be finite, unless it tests them. So is the result of a layer with learned weights: an
infinity that enters one has spoiled all of its row, in eager too. A convolution spoils only some pixels, which
`spotted` remembers for the rewrites that mix neighbours.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from ptec import ops
from ptec.dtypes import FLOATS
from ptec.ir import Block, Function, Node, Op, Trait, Value
from ptec.ops import Weight
from ptec.ops.attributes import Clamp, Number, Pad, Reduce
from ptec.ops.calls import KernelCall
from ptec.ops.elementwise import BY_NAME
from ptec.shapes import Scalar, lower, upper

PATIENCE = 8  # Turns round a loop, after which all that it carries is taken alike, so that a delay line settles.
_HUGE = 1e38  # The end of a range that is finite but unknown. A constant beyond it stands for infinity.
_TINY = 1e-19  # The product of two numbers below this is subnormal.
_SMALLEST_NORMAL = 2.0**-126
_LEAST_NORMAL_POWER, _LARGEST_FINITE_POWER = -87, 87  # Of e.
_STEEP = 1e3  # Beside a number this large, a rounding error is 1e-4.
_SCANNED_BYTES = 1 << 16
_FRACTION_BITS = 8  # A weight with no more is a count or a filter's tap, whose sums are exact.
_LAYERS = (ops.LINEAR, ops.CONV, ops.CONV_TRANSPOSE)


class Contents(NamedTuple):
    lo: float = -_HUGE
    hi: float = _HUGE
    nan: bool = False
    subnormal: bool = False
    learned: bool = False  # Learned weights went into it, so eager's own result is rounded at random.
    spotted: bool = False  # An infinity or a NaN may have come through a learned convolution, into some pixels.
    steep: bool = False  # It may dwarf its own details, since a mask's -1e9, a square or the like went into it.

    @property
    def infinite(self) -> bool:
        return self.lo == -math.inf or self.hi == math.inf

    @property
    def is_finite(self) -> bool:
        return not self.infinite and not self.nan

    @property
    def may_be_large(self) -> bool:
        return max(-self.lo, self.hi) >= _STEEP

    def avoids(self, number: float) -> bool:
        return self.lo - number >= _SMALLEST_NORMAL or number - self.hi >= _SMALLEST_NORMAL

    def within(self, lo: float, hi: float) -> "Contents":
        return self._replace(lo=lo, hi=hi)

    def joined(self, other: "Contents") -> "Contents":
        return Contents(
            min(self.lo, other.lo),
            max(self.hi, other.hi),
            self.nan or other.nan,
            self.subnormal or other.subnormal,
            self.learned or other.learned,
            self.spotted or other.spotted,
            self.steep or other.steep,
        )


_ANY_FINITE = Contents()
_LEARNED = Contents(learned=True)


def _end(bound: float) -> float:
    return bound if abs(bound) <= _HUGE else math.copysign(math.inf, bound)


def _of_scalar(value: Scalar) -> Contents:
    if not isinstance(value, int | float):
        return Contents(max(lower(value), -_HUGE), min(upper(value), _HUGE))
    if math.isnan(value):
        return Contents(0, 0, nan=True)
    return Contents(_end(value), _end(value), subnormal=0 < abs(value) < _TINY, steep=abs(value) >= _STEEP)


_SCANS: WeakKeyDictionary[Weight, Contents] = WeakKeyDictionary()


def _has_many_bits(numbers: NDArray[Any]) -> bool:
    scaled = numbers * 2.0**_FRACTION_BITS
    return bool(((scaled != scaled.round()) & np.isfinite(scaled)).any())


@np.errstate(all="ignore")
def _scanned(weight: Weight) -> Contents:
    if not weight.type.max_bytes:
        return _ANY_FINITE
    if weight.is_learned and weight.type.max_bytes > _SCANNED_BYTES:
        return _LEARNED
    tensor = weight.tensor().resolve_neg()
    tensor = tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]  # Without broadcasts.
    numbers = (tensor.float() if tensor.itemsize < 4 else tensor).numpy().reshape(-1)
    lo, hi = float(np.fmin.reduce(numbers)), float(np.fmax.reduce(numbers))
    has_nan = bool(np.isnan(numbers.max()))
    if not lo < hi:  # One number throughout, or only NaN.
        return _of_scalar(lo)._replace(nan=has_nan)
    has_tiny = not weight.is_learned and bool(((numbers != 0) & (abs(numbers) < _TINY)).any())
    is_steep = not weight.is_learned and max(-lo, hi) >= _STEEP
    return Contents(_end(lo), _end(hi), has_nan, has_tiny, learned=_has_many_bits(numbers), steep=is_steep)


def _of_weight(weight: Weight) -> Contents:
    if weight not in _SCANS:
        _SCANS[weight] = _scanned(weight)
    return _SCANS[weight]


def is_plain(constant: Value) -> bool:
    """Whether it holds one number throughout, or only numbers of a few bits, as a fixed filter does."""
    return constant.is_constant and not _of_weight(constant.weight).learned


def _joined(parts: Iterable[Contents]) -> Contents:
    return reduce(Contents.joined, parts)


def _saturated(bound: float) -> float:
    """Finite operands are taken not to overflow."""
    return bound if math.isinf(bound) else max(-_HUGE, min(bound, _HUGE))


def _unknown(*parts: Contents) -> Contents:
    """The result of any function that is finite on finite operands."""
    known = _joined((_ANY_FINITE, *parts))
    return known if known.is_finite else known._replace(lo=-math.inf, hi=math.inf, nan=True)


def _negated(x: Contents) -> Contents:
    return x.within(-x.hi, -x.lo)


def _magnitude(x: Contents) -> Contents:
    return x.within(max(x.lo, -x.hi, 0), max(x.hi, -x.lo))


def _added(x: Contents, y: Contents) -> Contents:
    if math.isnan(x.lo + y.hi) or math.isnan(x.hi + y.lo):
        return _unknown(x, y)
    return x.joined(y).within(_saturated(x.lo + y.lo), _saturated(x.hi + y.hi))


def _multiplied(x: Contents, y: Contents) -> Contents:
    if (x.infinite and not y.avoids(0)) or (y.infinite and not x.avoids(0)):
        return _unknown(x, y)
    corners = [_saturated(a * b) for a in (x.lo, x.hi) for b in (y.lo, y.hi)]
    product = x.joined(y).within(min(corners), max(corners))
    if x.steep and y.steep:  # A product of products, as in `cumprod`, soon underflows.
        return product._replace(subnormal=True)
    return product._replace(steep=True) if x.may_be_large and y.may_be_large else product


def _squared(x: Contents) -> Contents:
    size = _magnitude(x)
    return size._replace(lo=_saturated(size.lo * size.lo), hi=_saturated(size.hi * size.hi), steep=True)


def _inverted(x: Contents) -> Contents:
    if x.avoids(0):
        inverse = x.within(1 / x.hi, 1 / x.lo)
        return inverse._replace(steep=inverse.may_be_large)
    return x.within(0 if x.lo >= 0 else -math.inf, math.inf)


def _root(x: Contents) -> Contents:
    return x._replace(lo=math.sqrt(max(x.lo, 0)), hi=math.sqrt(max(x.hi, 0)), nan=x.nan or x.lo < 0)


def _exponential(x: Contents) -> Contents:
    lo = math.exp(min(x.lo, _LARGEST_FINITE_POWER))
    hi = math.exp(x.hi) if x.hi < _LARGEST_FINITE_POWER else math.inf
    return x._replace(lo=lo, hi=hi, subnormal=x.lo < _LEAST_NORMAL_POWER, steep=True)


def _logarithm(x: Contents) -> Contents:
    lo = -_HUGE if x.lo > 0 else -math.inf
    return x._replace(lo=lo, hi=max(x.hi, _HUGE), nan=x.nan or x.lo < 0, subnormal=False, steep=False)


def _larger(x: Contents, y: Contents) -> Contents:
    return x.joined(y).within(max(x.lo, y.lo), max(x.hi, y.hi))


def _smaller(x: Contents, y: Contents) -> Contents:
    return x.joined(y).within(min(x.lo, y.lo), min(x.hi, y.hi))


def _summed(x: Contents) -> Contents:
    """Of any number of terms."""
    total = _added(x, x)
    return total.within(_saturated(min(x.lo, 0) * _HUGE), _saturated(max(x.hi, 0) * _HUGE))


def _partial(*parts: Contents) -> Contents:
    """The result of a function that has poles, or no value outside its domain."""
    return _unknown(Contents(nan=True), *parts)


_ELEMENTWISE: dict[Op, Callable[..., Contents]] = {
    ops.ADD: _added,
    ops.SUB: lambda x, y: _added(x, _negated(y)),
    ops.MUL: _multiplied,
    ops.DIV: lambda x, y: _multiplied(x, _inverted(y)),
    ops.WHERE: lambda _, x, y: x.joined(y),
    BY_NAME["neg"]: _negated,
    BY_NAME["abs"]: _magnitude,
    BY_NAME["reciprocal"]: _inverted,
    BY_NAME["sqrt"]: _root,
    BY_NAME["rsqrt"]: lambda x: _inverted(_root(x)),
    BY_NAME["exp"]: _exponential,
    BY_NAME["expm1"]: lambda x: _added(_exponential(x), _of_scalar(-1)),
    BY_NAME["log1p"]: lambda x: _logarithm(_added(x, _of_scalar(1))),
    BY_NAME["sigmoid"]: lambda x: x._replace(lo=0, hi=1, subnormal=x.lo < _LEAST_NORMAL_POWER),
    BY_NAME["tanh"]: lambda x: x.within(-1, 1),
    BY_NAME["maximum"]: _larger,
    BY_NAME["minimum"]: _smaller,
    **{BY_NAME[name]: _logarithm for name in ("log", "log2", "log10")},
    **{BY_NAME[name]: _partial for name in ("acos", "acosh", "asin", "atanh", "cosh", "sinh")},
    **{BY_NAME[name]: _partial for name in ("pow", "fmod", "remainder", "floor_divide")},
}
_SELECTIONS = (ops.CAST, ops.TAKE, ops.PUT, ops.WRITE_SLICE, ops.CONCAT, ops.AMAX, ops.AMIN, ops.MAX_POOL)
_AVERAGES = (ops.MEAN, ops.AVG_POOL, ops.RESIZE_BILINEAR)


class AllContents:
    """Of every tensor in a function, as it is now."""

    def __init__(self, function: Function, suspects: Iterable[Value] = ()) -> None:
        """`suspects` are inputs and states that may hold anything."""
        self._found = dict.fromkeys(suspects, _partial())
        for value, state in function.states.items():
            if value not in self._found and state.type.dtype in FLOATS:
                self._found[value] = _of_weight(state.initial).joined(_partial() if state.is_special else _ANY_FINITE)
        updates = [function.body.results[index] for index in function.updates.values()]
        self._repeat([function.body], list(function.updates), updates)

    def __getitem__(self, value: Value) -> Contents:
        if value.dtype not in FLOATS:
            return _ANY_FINITE
        return _of_weight(value.weight) if value.is_constant else self._found.get(value, _ANY_FINITE)

    def is_learned_layer(self, node: Node) -> bool:
        if node.op is ops.MATMUL:
            return all(self[x].learned for x in node.inputs)
        if node.op not in _LAYERS:
            return Trait.QUANTIZED in node.op.traits
        weight = node.inputs[1]
        return not is_plain(weight) if weight.is_constant else self[weight].learned

    def _widen(self, targets: Sequence[Value], sources: Sequence[Value]) -> bool:
        """Lets each target hold what its source may. Gives whether any special value is new there."""
        before = [self[target] for target in targets]
        for target, source in zip(targets, sources, strict=True):
            self._found[target] = self[target].joined(self[source])
        return before != [self[target] for target in targets]

    def _repeat(self, blocks: Sequence[Block], carried: Sequence[Value], results: Sequence[Value]) -> None:
        for turn in itertools.count():
            for block in blocks:
                for node in block:
                    self._visit(node)
            if not self._widen(carried, results):
                return
            if turn == PATIENCE:
                self._found |= dict.fromkeys(carried, _joined(self[value] for value in carried))

    def _visit(self, node: Node) -> None:
        if node.op is ops.IF:
            self._repeat(node.regions, (), ())
            for region in node.regions:
                self._widen(node.outputs, region.results)
        elif node.regions:
            body = node.regions[-1]
            self._widen(body.parameters, node.inputs)
            self._repeat([body], body.parameters, body.results)
            self._widen(node.outputs, body.parameters)
            for test in node.regions[:-1]:
                self._widen(test.parameters, body.parameters)
                self._repeat([test], (), ())
        elif floats := [value for value in node.outputs if value.dtype in FLOATS]:
            result = self._result(node)
            result = result._replace(steep=result.steep and result.may_be_large)
            is_normal = result.avoids(0) and min(abs(result.lo), abs(result.hi)) >= _TINY
            self._found |= dict.fromkeys(floats, result._replace(subnormal=False) if is_normal else result)

    def _result(self, node: Node) -> Contents:
        op, attrs = node.op, node.attrs
        operands = [self[value] for value in node.inputs]
        if op is not ops.MATMUL and self.is_learned_layer(node):
            is_fixed_filter = op in _LAYERS and node.inputs[1].is_constant and not node.inputs[1].weight.is_learned
            x = operands[0] if operands else _LEARNED
            if is_fixed_filter:
                return _unknown(x._replace(learned=True, subnormal=False))
            is_spotted = x.spotted or (op in ops.IMAGE_LAYERS and not x.is_finite)
            return _LEARNED._replace(spotted=is_spotted, steep=x.steep)
        if op is ops.MUL and node.inputs[0] is node.inputs[1]:
            return _squared(operands[0])
        if op in _ELEMENTWISE:
            return _ELEMENTWISE[op](*operands)
        if Trait.MOVES in op.traits or op in _SELECTIONS:
            return _joined([self[value] for value in node.inputs if value.dtype in FLOATS] or operands)
        if isinstance(attrs, Number):
            return _of_scalar(attrs.value)
        if isinstance(attrs, Pad):
            return operands[0].joined(_of_scalar(attrs.value))
        if isinstance(attrs, Clamp):
            lo, hi = (_of_scalar(bound)._replace(steep=False) for bound in attrs.bounds)
            return _smaller(_larger(operands[0], lo), hi)
        if op is ops.SOFTMAX:
            return operands[0]._replace(lo=0, hi=1, nan=not operands[0].is_finite, subnormal=True)
        if op is ops.ATTENTION:
            return _unknown(*operands)._replace(steep=operands[2].steep)
        if op is ops.SUM:
            return _summed(operands[0])
        if op in _AVERAGES:
            axes = attrs.axes if isinstance(attrs, Reduce) else ()
            may_be_of_nothing = any(lower(node.inputs[0].shape[axis]) < 1 for axis in axes)
            return operands[0]._replace(nan=may_be_of_nothing or _added(operands[0], operands[0]).nan)
        if op in (*_LAYERS, ops.MATMUL):
            return reduce(_added, operands[2:], _summed(_multiplied(*operands[:2])))
        if isinstance(attrs, KernelCall) and attrs.kernel.name.startswith("aten::prod"):
            return _unknown(*operands)._replace(subnormal=True, steep=True)
        return _unknown(*operands)


def note_special_states(functions: Sequence[Function]) -> None:
    """An infinity or a NaN that one method leaves in a state is there for the others."""
    sharing = [function for function in functions if function.states]
    special = set()
    for function in sharing if len(sharing) > 1 else ():
        contents = AllContents(function)
        special |= {state.name for value, state in function.states.items() if not contents[value].is_finite}
    for function in sharing:
        for state in function.states.values():
            state.is_special = state.name in special
