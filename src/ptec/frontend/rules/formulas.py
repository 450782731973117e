"""Everyday mathematics that has no kernel, written where possible in operations that XNNPACK has."""

import math

import torch

from ptec import ops
from ptec.dtypes import FLOATS, DType
from ptec.frontend.importer.calls import Importer
from ptec.frontend.importer.registry import rule
from ptec.frontend.rules.helpers.terms import Term, formula
from ptec.frontend.rules.pointwise import maximum, minimum
from ptec.ir import Value

_SOFTPLUS_IS_LINEAR = 17  # From here on, softplus(x) rounds to x in float32.


def finite(x: Term) -> Term:
    """With the largest numbers in place of infinities, so that subtracting it from an infinity gives no NaN."""
    most = torch.finfo(ops.to_torch(x.value.dtype)).max
    return x.clamp(-most, most)


def _log1p_exp(x: Term) -> Term:
    """For x <= 0. XNNPACK has no log1p, and its log is coarse near 1, so this sums the series of 2 * atanh."""
    small = x.exp()
    if x.value.dtype is DType.float64:
        return small.log1p()
    ratio = small / (small + 2)
    return ratio * (ratio * ratio).polynomial([2 / odd for odd in range(1, 13, 2)])


def soft_maximum_of_zero(x: Term) -> Term:
    return x.clamp(0, None) + _log1p_exp(-abs(x))


@formula("logaddexp", tensors=2)
def logaddexp(x: Term, y: Term) -> Term:
    larger = x.maximum(y)
    return larger + _log1p_exp(-abs(x.minimum(y) - finite(larger)))


@formula("logaddexp2", tensors=2)
def logaddexp2(x: Term, y: Term) -> Term:
    return logaddexp(x * math.log(2), y * math.log(2)) / math.log(2)


@formula("softplus")
def softplus(x: Term, beta: float, threshold: float) -> Term:
    result = soft_maximum_of_zero(x * beta) / beta
    is_same = threshold >= _SOFTPLUS_IS_LINEAR and x.value.dtype is DType.float32
    return result if is_same else (x * beta > threshold).choose(x, result)


formula("log_sigmoid")(lambda x: -soft_maximum_of_zero(-x))
formula("exp2", "special_exp2", "prims::exp2")(lambda x: 2**x)
formula("prims::cbrt")(lambda x: x.sign() * abs(x) ** (1 / 3))
formula("prims::fma", tensors=3)(lambda x, y, z: x * y + z)
formula("angle")(lambda x: x.isnan().choose(x, (x < 0).to(x.value.dtype) * math.pi))
formula("threshold")(lambda x, limit, value: (x <= limit).choose(value, x))


@formula("mish")
def mish(x: Term) -> Term:
    """tanh(log(1 + e)) is a ratio of polynomials in e."""
    power = x.clamp(None, 20).exp()
    numerator = power * (power + 2)
    return x * (numerator / (numerator + 2))


@formula("hypot", "prims::hypot", tensors=2)
def hypot(x: Term, y: Term) -> Term:
    """Scaled, since the squares may overflow or vanish."""
    larger, smaller = abs(x).maximum(abs(y)), abs(x).minimum(abs(y))
    ratio = (smaller < larger).choose(smaller / larger, 1)
    return (x.isinf() | y.isinf()).choose(math.inf, larger * (ratio * ratio + 1).sqrt())


def _is_negative(x: Term) -> Term:
    """Also of -0.0."""
    return (x < 0) | (1 / x < 0) if x.value.dtype in FLOATS else x < 0


rule("signbit", "prims::signbit")(lambda b, x: _is_negative(Term(b, x)).value)
formula("copysign", tensors=2)(lambda x, y: _is_negative(y).choose(-abs(x), abs(x)))


@formula("round.decimals")
def round_to_decimals(x: Term, *, decimals: int) -> Term:
    scale = 10.0 ** abs(decimals)
    return (x * scale).round() / scale if decimals >= 0 else (x / scale).round() * scale


def _ignoring_nan(b: Importer, x: Value, y: Value) -> tuple[Value, Value]:
    first, second = (Term(b, b.cast(operand, b.dtype)) for operand in (x, y))
    if b.dtype not in FLOATS:
        return x, y
    return first.isnan().choose(second, first).value, second.isnan().choose(first, second).value


rule("fmax", "prims::fmax")(lambda b, x, y: maximum(b, *_ignoring_nan(b, x, y)))
rule("fmin", "prims::fmin")(lambda b, x, y: minimum(b, *_ignoring_nan(b, x, y)))


@rule("isfinite", "prims::isfinite")
def isfinite(b: Importer, x: Value) -> Value:
    return (abs(Term(b, x)) < math.inf).value if x.dtype in FLOATS else b.full(x.shape, True, DType.bool)


@rule("frexp", "prims::frexp", costly=True)
def frexp(b: Importer, x: Value) -> tuple[Value, Value]:
    wide = Term(b, x).to(DType.float64)
    is_plain = wide.ne(0) & (abs(wide) < math.inf)
    guess = is_plain.choose(abs(wide).log2().floor().clamp(None, 1023), -1)
    scaled = wide / 2**guess
    # Just below a power of two, the logarithm rounds up to a whole number.
    step = (abs(scaled) >= 1).to(DType.float64)
    return is_plain.choose(scaled / (step + 1), wide).value, is_plain.choose(guess + step, 0).value


@rule("gcd", "prims::gcd", costly=True)
def gcd(b: Importer, x: Value, y: Value) -> Value:
    shape = b.broadcast([x.shape, y.shape])

    def euclid(first: Value, second: Value) -> list[Value]:
        done = b.elementwise("eq", second, 0)
        return [
            b.where(done, first, second),
            b.elementwise("remainder", b.where(done, 0, first), b.where(done, 1, second)),
        ]

    def is_unfinished(_: Value, second: Value) -> Value:
        return b.reduce(ops.ANY, b.cast(second, DType.bool), range(len(shape)), keep=False)

    start = [b.expand(b.elementwise("abs", b.cast(operand, DType.int64)), shape) for operand in (x, y)]
    return b.while_loop(start, is_unfinished, euclid)[0]
