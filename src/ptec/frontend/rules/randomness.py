"""Random numbers and dropout, all made from the kernels `rand` and `randn`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ptec import ops
from ptec.dtypes import DType
from ptec.frontend.importer.calls import Importer
from ptec.frontend.importer.registry import rule
from ptec.frontend.rules.helpers.axes import forbid
from ptec.frontend.rules.helpers.terms import Term
from ptec.frontend.rules.scans import running_sum
from ptec.frontend.rules.searching import bisect
from ptec.frontend.rules.sorting import topk, unstable_sort
from ptec.ir import TensorType, Value
from ptec.ops.builder import Operand
from ptec.ops.unavailable import UNAVAILABLE
from ptec.shapes import Dim


def _draw(b: Importer, kernel: str, shape: Sequence[Dim], dtype: DType) -> Term:
    return Term(b, b.call(f"{kernel}.out", tuple(shape), type=TensorType(dtype, tuple(shape))))


def _uniform(b: Importer, shape: Sequence[Dim] | None = None) -> Term:
    """In [0, 1), by default in the shape of the call's result. In float64, since the kernel may round up to 1."""
    return _draw(b, "rand", b.result_types[0].shape if shape is None else shape, DType.float64)


def _as_term(b: Importer, x: Operand, dtype: DType = DType.float64) -> Term:
    return Term(b, b.scalar(x, dtype))


@rule("rand", "rand_like")
def rand(b: Importer, *_: Any, **__: Any) -> Value:
    below_one = 1 - torch.finfo(ops.to_torch(b.exact_dtype)).eps / 2
    return _draw(b, "rand", b.result_types[0].shape, b.dtype).clamp(None, below_one).value


def _normal(b: Importer, mean: Operand = 0, std: Operand = 1) -> Term:
    return _draw(b, "randn", b.result_types[0].shape, b.dtype) * _as_term(b, std, b.dtype) + _as_term(b, mean, b.dtype)


def _distribution(*names: str) -> Callable[[Callable[..., Term]], None]:
    """Registers a function of the positional arguments. The others only say where the result goes."""

    def register(draw: Callable[..., Term]) -> None:
        rule(*names)(lambda b, *arguments, **_: draw(b, *arguments).value)

    return register


def _between(b: Importer, low: Operand, high: Operand) -> Term:
    return _uniform(b) * (_as_term(b, high) - _as_term(b, low)) + _as_term(b, low)


def _integers(b: Importer, *limits: Operand) -> Term:
    return _between(b, *(0, *limits)[-2:]).floor()


_distribution("randn", "randn_like")(lambda b, _: _normal(b))
_distribution("normal")(lambda b, mean, std, *_: _normal(b, mean, std))
_distribution("normal_functional")(lambda b, _, mean, std: _normal(b, mean, std))
_distribution("log_normal")(lambda b, _, mean, std: _normal(b, mean, std).exp())
_distribution("uniform")(lambda b, _, low, high: _between(b, low, high))
_distribution("randint")(lambda b, *arguments: _integers(b, *arguments[:-1]))
_distribution("randint_like", "random.to")(lambda b, _, *limits: _integers(b, *limits))
_distribution("bernoulli")(lambda b, x, p=None: _uniform(b) < _as_term(b, x if p is None else p))
_distribution("exponential")(lambda b, _, rate: (-_uniform(b)).log1p() / -rate)
_distribution("geometric")(lambda b, _, p: ((-_uniform(b)).log1p() / math.log1p(-p)).floor() + 1)
_distribution("cauchy")(lambda b, _, median, width: ((_uniform(b) - 0.5) * math.pi).tan() * width + median)
rule("randperm")(lambda b, *_, **__: unstable_sort(b, _uniform(b).value, 0)[1])
rule("prims::normal")(lambda b, _, *, mean, std, **__: _normal(b, mean, std).value)
rule("prims::uniform")(lambda b, _, *, low, high, **__: _between(b, low, high).value)


@rule("multinomial")
def multinomial(b: Importer, weights: Value, count: Dim, replacement: bool, **_: Any) -> Value:
    shares = _as_term(b, weights)
    totals = Term(b, b.reduce(ops.SUM, shares.value, [-1]))
    forbid(b, (~((shares >= 0) & (totals > 0) & (totals < math.inf))).value, "multinomial is given invalid weights")
    if replacement or count == 1:
        running = running_sum(b, shares.value, -1)
        whole = Term(b, b.slice(running, -1, weights.shape[-1] - 1, 1))
        return bisect(b, running, (_uniform(b) * whole).value, right=True)
    # Of exponential clocks that run at these rates, the first to ring are a sample without replacement.
    return topk(b, (shares / -_uniform(b, weights.shape).log()).value, count, -1, True, True)[1]


@rule("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout", exact=True)
def dropout_off(b: Importer, x: Value, probability: float, train: bool) -> Any:
    return NotImplemented if train and probability else x


@rule("native_dropout")
def native_dropout(b: Importer, x: Value, probability: float, train: bool | None) -> tuple[Value, Value]:
    if train is False or not probability:
        return x, b.full(x.shape, True, DType.bool)
    kept = _draw(b, "rand", x.shape, x.dtype) >= probability
    return (kept.to(x.dtype) * Term(b, x) * (1 / (1 - probability) if probability < 1 else 0)).value, kept.value


@rule("dropout")
def dropout_on(b: Importer, x: Value, probability: float, train: bool) -> Value:
    """Some models drop features on purpose when they predict. None drops attention weights."""
    weights = x.node.inputs[0] if x.node and x.op is ops.CAST else x
    if weights.op is ops.SOFTMAX:
        reason = "it drops attention weights at random, as in training; call model.eval() before exporting"
        return b.build(UNAVAILABLE, type=x.type, operator="aten.dropout", reason=reason)
    return native_dropout(b, x, probability, train)[0]


@rule("rrelu")
def rrelu(b: Importer, x: Value, low: float, high: float, train: bool, *_: Any) -> Value:
    slope = _between(b, low, high).to(x.dtype).value if train else (low + high) / 2
    return b.add(b.clamp(x, 0, None), b.mul(b.clamp(x, None, 0), slope))
