"""The commoner special functions. They are computed in float64, to about nine digits."""

import math
from typing import Any

from ptec.dtypes import DType
from ptec.errors import UnsupportedError
from ptec.frontend.importer.calls import Importer
from ptec.frontend.importer.registry import rule
from ptec.frontend.rules.helpers.terms import Term, formula
from ptec.ir import Value

_ROOT_PI, _ROOT_2 = math.sqrt(math.pi), math.sqrt(2)
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730)  # The 2nd, the 4th and so on.
_GAMMA_SHIFT = 8  # The gamma functions' asymptotic series are used this far to the right.
_ERFC_TAIL = 3.5  # Beyond it, 1 - erf(x) has too few digits.
_BESSEL_TAIL = 15.0


@formula("special_erfcx", "prims::erfcx", precise=True)
def erfcx(x: Term) -> Term:
    fraction = x
    for level in range(14, 0, -1):  # Laplace's continued fraction.
        fraction = x + (level / 2) / fraction
    return (x > _ERFC_TAIL).choose((1 / _ROOT_PI) / fraction, (x * x).exp() * (1 - x.erf()))


@formula("erfc", "special_erfc", "prims::erfc", precise=True)
def erfc(x: Term) -> Term:
    return (x > _ERFC_TAIL).choose((-x * x).exp() * erfcx(x), 1 - x.erf())


@formula("special_log_ndtr", precise=True)
def log_ndtr(x: Term) -> Term:
    distance = abs(x) / _ROOT_2
    log_tail = (erfcx(distance) / 2).log() - distance * distance
    return (x < 0).choose(log_tail, (-log_tail.exp()).log1p())


def _inverse_erfc(tail: Term) -> Term:
    """For a tail of at most 1: Winitzki's estimate, then Newton's method on the logarithm."""
    b, shape = tail.b, 0.147
    logarithm = (tail * (2 - tail)).log()
    middle = logarithm / 2 + 2 / (math.pi * shape)
    estimate = abs((middle * middle - logarithm / shape).sqrt() - middle).sqrt()
    wanted = tail.log()

    def improve(_: Any, value: Value) -> list[Value]:
        y = Term(b, value)
        scaled = erfcx(y)
        return [(y + (scaled.log() - y * y - wanted) * scaled * (_ROOT_PI / 2)).value]

    return tail.eq(0).choose(math.inf, Term(b, b.loop(3, [estimate.value], improve)[0]))


@formula("erfinv", "special_erfinv", "prims::erf_inv", precise=True)
def erfinv(x: Term) -> Term:
    return (abs(x) < 1e-5).choose(x * (_ROOT_PI / 2), x.sign() * _inverse_erfc(1 - abs(x)))


@formula("special_ndtri", "prims::ndtri", precise=True)
def ndtri(p: Term) -> Term:
    return (p - 0.5).sign() * _inverse_erfc(p.minimum(1 - p) * 2) * _ROOT_2


def _reflected(x: Term) -> tuple[list[Term], Term, Term]:
    """With y the positive one of x and 1 - x: the steps from y, where they end, and pi * x less whole periods."""
    y = (x < 0).choose(1 - x, abs(x))
    return [y + step for step in range(_GAMMA_SHIFT)], y + _GAMMA_SHIFT, (x - x.round()) * math.pi


@formula("lgamma", "special_gammaln", "prims::lgamma", precise=True)
def lgamma(x: Term) -> Term:
    steps, z, angle = _reflected(x)
    series = (1 / (z * z)).polynomial([n / (2 * k * (2 * k - 1)) for k, n in enumerate(_BERNOULLI, 1)]) / z
    result = (z - 0.5) * z.log() - z + math.log(2 * math.pi) / 2 + series - sum(step.log() for step in steps)
    return x.isinf().choose(math.inf, (x < 0).choose((math.pi / abs(angle.sin())).log() - result, result))


@formula("digamma", "special_digamma", "special_psi", "prims::digamma", precise=True)
def digamma(x: Term) -> Term:
    steps, z, angle = _reflected(x)
    series = (1 / (z * z)).polynomial([0, *(n / (2 * k) for k, n in enumerate(_BERNOULLI, 1))])
    result = z.log() - 0.5 / z - series - sum(1 / step for step in steps)
    return (x < 0).choose(angle.eq(0).choose(math.nan, result - math.pi / angle.tan()), result)


def _trigamma(x: Term) -> Term:
    steps, z, angle = _reflected(x)
    result = ((1 / (z * z)).polynomial([1, *_BERNOULLI]) + 0.5 / z) / z + sum(1 / (step * step) for step in steps)
    return (x < 0).choose((math.pi / angle.sin()) ** 2 - result, result)


@rule("polygamma", "special_polygamma", costly=True)
def polygamma(b: Importer, order: int, x: Value) -> Value:
    if order > 1:
        raise UnsupportedError("only orders 0 and 1 are supported")
    return (_trigamma if order else digamma)(Term(b, x).to(DType.float64)).value


def _scaled_bessel(x: Term, order: int) -> Term:
    """exp(-|x|) times the modified Bessel function of the first kind: its power series, or its asymptotic one."""
    size = abs(x)
    powers = [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(28)]
    near = (size * size / 4).polynomial(powers) * (-size).exp()
    inverses = [math.prod(((2 * j - 1) ** 2 - 4 * order**2) / (8 * j) for j in range(1, k + 1)) for k in range(12)]
    far = (1 / size).polynomial(inverses) / (size * (2 * math.pi)).sqrt()
    return (size > _BESSEL_TAIL).choose(*((far * x.sign(), near * x / 2) if order else (far, near)))


def _bessel(order: int) -> None:
    name = f"i{order}"
    formula(f"special_{name}e", f"prims::bessel_{name}e", precise=True)(lambda x: _scaled_bessel(x, order))
    plain = name, f"special_{name}", f"special_modified_bessel_{name}", f"prims::bessel_{name}"
    formula(*plain, precise=True)(lambda x: _scaled_bessel(x, order) * abs(x).exp())


_bessel(0)
_bessel(1)
