"""Operators on complex tensors.

A call with a complex argument is lowered by the rules named "complex::...", since a rule that was written for real
numbers may be silently wrong for it. Those that hold for both are listed here.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from ptec.frontend.importer.calls import Importer
from ptec.frontend.importer.complex_pairs import define_formula
from ptec.frontend.importer.registry import rule
from ptec.ir import Value
from ptec.ops import to_torch
from ptec.ops.elementwise import BY_NAME

Lowering = Callable[..., Value]

_AS_FOR_REALS = """
    alias alias_copy detach detach_copy clone contiguous lift_fresh lift_fresh_copy positive to _to_copy type_as copy
    convert_element_type view.default view_copy.default reshape _unsafe_view view_as reshape_as flatten unflatten
    unsqueeze unsqueeze_copy squeeze squeeze_copy permute permute_copy transpose transpose_copy swapaxes swapdims t
    expand expand_copy expand_as broadcast_to broadcast_in_dim repeat slice slice_copy slice_scatter narrow select
    select_copy select_scatter split split_with_sizes chunk unbind cat concat concatenate stack flip roll diagonal
    diagonal_scatter as_strided tril triu unfold unfold_copy unfold_backward constant_pad_nd pad reflection_pad1d
    reflection_pad2d replication_pad1d replication_pad2d embedding index index_select index_copy index_put gather
    masked_select masked_fill where nonzero zeros ones empty full zeros_like ones_like empty_like full_like new_zeros
    new_ones new_empty new_full empty_strided empty_permuted fill zero scalar_tensor sym_size sym_numel
    _assert_tensor_metadata add sub subtract rsub mul multiply div divide true_divide neg square reciprocal pow sqrt
    rsqrt exp log sin cos tan sinh cosh tanh sigmoid eq ne sum mean cumsum matmul mm bmm mv dot linear addmm baddbmm
    addbmm einsum convolution conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
"""


def _on_complex(*names: str) -> Callable[[Lowering], Lowering]:
    return rule(*(f"complex::{name}" for name in names), exact=True)


_on_complex(*_AS_FOR_REALS.split())(Importer.as_for_reals)


@rule("polar")
def polar(b: Importer, magnitude: Value, angle: Value) -> Value:
    return b.pair(b.mul(magnitude, b.elementwise("cos", angle)), b.mul(magnitude, b.elementwise("sin", angle)))


def _power(b: Importer, z: Value) -> Value:
    real, imaginary = b.parts(z)
    return b.add(b.mul(real, real), b.mul(imaginary, imaginary))


@_on_complex("abs")
def magnitude(b: Importer, z: Value) -> Value:
    """The parts are scaled first, since their squares may overflow or vanish."""
    real, imaginary = (b.elementwise("abs", part) for part in b.parts(z))
    limits = torch.finfo(to_torch(real.dtype))
    scale = b.clamp(b.add(real, imaginary), limits.tiny, limits.max)
    return b.mul(b.elementwise("sqrt", _power(b, _shrunk(b, z, scale))), scale)


@_on_complex("angle")
def angle(b: Importer, z: Value) -> Value:
    return b.elementwise("atan2", *b.parts(z)[::-1])


def _shrunk(b: Importer, z: Value, divisor: Value) -> Value:
    return b.pair(*(b.div(part, divisor) for part in b.parts(z)))


@_on_complex("sgn")
def direction(b: Importer, z: Value) -> Value:
    size = magnitude(b, z)
    return _shrunk(b, z, b.where(b.elementwise("eq", size, 0), 1, size))


def _on_both_parts(name: str, join: str) -> Callable[..., Value]:
    def test(b: Importer, *zs: Value) -> Value:
        return b.elementwise(join, *(b.elementwise(name, *parts) for parts in zip(*map(b.parts, zs), strict=True)))

    return test


def _divide(b: Importer, z: Value, divisor: Value) -> Value:
    if b.conjugate(divisor) is divisor:
        return _shrunk(b, z, b.parts(divisor)[0])
    return _shrunk(b, b.mul(z, b.conjugate(divisor)), _power(b, divisor))


def _exp(b: Importer, z: Value) -> Value:
    real, imaginary = b.parts(z)
    return polar(b, b.elementwise("exp", real), imaginary)


def _log(b: Importer, z: Value) -> Value:
    return b.pair(b.elementwise("log", magnitude(b, z)), angle(b, z))


def _hyperbolic(first: str, second: str) -> Callable[[Importer, Value], Value]:
    def formula(b: Importer, z: Value) -> Value:
        x, y = b.parts(z)
        return b.pair(*(b.mul(b.elementwise(f, x), b.elementwise(g, y)) for f, g in ((first, "cos"), (second, "sin"))))

    return formula


def _tanh(b: Importer, z: Value) -> Value:
    """By the addition theorem, which does not overflow where sinh and cosh do."""
    x, y = b.parts(z)
    x, y = b.elementwise("tanh", x), b.elementwise("tan", y)
    return b.div(b.pair(x, y), b.pair(b.scalar(1, x.dtype), b.mul(x, y)))


def _turned(b: Importer, z: Value, factor: Any) -> Value:
    return b.mul(z, b.scalar(factor, z.dtype))


_BY_FORMULA: dict[str, Callable[..., Value]] = {
    "div": _divide,
    "reciprocal": lambda b, z: b.div(1, z),
    "exp": _exp,
    "log": _log,
    "sqrt": lambda b, z: polar(b, b.elementwise("sqrt", magnitude(b, z)), b.mul(angle(b, z), 0.5)),
    "rsqrt": lambda b, z: b.div(1, b.elementwise("sqrt", z)),
    "pow": lambda b, z, exponent: _exp(b, b.mul(_log(b, z), exponent)),
    "sinh": _hyperbolic("sinh", "cosh"),
    "cosh": _hyperbolic("cosh", "sinh"),
    "tanh": _tanh,
    "sin": lambda b, z: _turned(b, b.elementwise("sinh", _turned(b, z, 1j)), -1j),
    "cos": lambda b, z: b.elementwise("cosh", _turned(b, z, 1j)),
    "tan": lambda b, z: _turned(b, _tanh(b, _turned(b, z, 1j)), -1j),
    "sigmoid": lambda b, z: b.mul(b.add(_tanh(b, b.mul(z, 0.5)), 1), 0.5),
    "eq": _on_both_parts("eq", "bitwise_and"),
    "ne": _on_both_parts("ne", "bitwise_or"),
}
for _name, _formula in _BY_FORMULA.items():
    define_formula(BY_NAME[_name], _formula)


@_on_complex("linalg_vector_norm")
def vector_norm(b: Importer, z: Value, *options: Any, **_: Any) -> Any:
    return b.aten("linalg_vector_norm", magnitude(b, z), *options)


@_on_complex("var.correction")
def variance(b: Importer, z: Value, *options: Any, **named: Any) -> Value:
    return b.add(*(b.aten("var.correction", part, *options, **named) for part in b.parts(z)))


def _product(of_magnitudes: str, of_angles: str) -> Lowering:
    def multiply(b: Importer, z: Value, *options: Any, **_: Any) -> Value:
        z = b.cast(z, b.dtype)
        return polar(b, b.aten(of_magnitudes, magnitude(b, z), *options), b.aten(of_angles, angle(b, z), *options))

    return multiply


_on_complex("prod.default")(_product("prod", "sum"))
_on_complex("prod.dim_int")(_product("prod.dim_int", "sum.dim_IntList"))
_on_complex("cumprod")(_product("cumprod", "cumsum"))
rule("complex.default")(Importer.pair)
rule("view_as_complex", "view_as_complex_copy", exact=True)(Importer.as_complex)
_on_complex("view_as_real", "view_as_real_copy")(Importer.as_real)
_on_complex("real")(lambda b, z: b.parts(z)[0])
_on_complex("imag")(lambda b, z: b.parts(z)[1])
_on_complex("conj", "_conj", "conj_physical", "_conj_physical")(Importer.conjugate)
_on_complex("resolve_conj", "resolve_neg")(lambda b, z: z)
_on_complex("isnan")(_on_both_parts("isnan", "bitwise_or"))
_on_complex("isinf")(_on_both_parts("isinf", "bitwise_or"))
_on_complex("exp2")(lambda b, z: _exp(b, b.mul(z, math.log(2))))
_on_complex("expm1")(lambda b, z: b.sub(_exp(b, z), 1))
_on_complex("log1p")(lambda b, z: _log(b, b.add(z, 1)))
_on_complex("log2")(lambda b, z: b.div(_log(b, z), math.log(2)))
_on_complex("log10")(lambda b, z: b.div(_log(b, z), math.log(10)))
