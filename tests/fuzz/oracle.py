"""Eager's results, for those programs only on which two correct implementations could not disagree.

Every line runs three times: in float32, and twice in float64 with each inexact result moved by a few float32 roundings,
in opposite directions. A value that merely happens to lie on the edge of a cast or a comparison crosses it in one of
these runs. A value that is exact, such as a sum of whole numbers, stays where it is.
"""

import zlib
from contextlib import nullcontext
from functools import lru_cache

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from tests.fuzz.graphs import EAGER, assigned

_LARGEST = 4000
_MOST_AXES = 5
_AGREEMENT = 1e-5  # A tenth of what the compiled file is allowed.
_ROUNDING = 3e-7
# A number is exact if it has at most 18 significant bits, which leaves float32 room to add many in any order.
_LOW_BITS = (1 << 35) - 1
_SMALLEST_NORMAL = np.finfo(np.float32).smallest_normal
_RANDOM = np.random.default_rng(0)
_NOISE = _ROUNDING * _RANDOM.uniform(0.3, 1, 2 * _LARGEST) * _RANDOM.choice((-1, 1), 2 * _LARGEST)

# The sign of a zero is anyone's choice after the first of these, and after the second if an operand has a -0.0.
_FORMULAS = ("matmul", "linear", "conv", "attention", "norm", "gelu", "silu", "hard", "elu", "interpolate", "einsum")
_SELECTIONS = ("relu", "clamp", "max", "min", "sum", "mean", "pool", "sort", "topk", "remainder", "sign")
_SUMS = {"matmul", "__matmul__", "linear", "conv1d", "conv2d", "sum", "mean"}
_RESIDUE = 1e-13  # Of a sum of magnitudes. Float64's own rounding leaves less.
# These round nothing, so equal elements stay equal.
_COPIES = {"masked_fill", "where", "clone", "contiguous", "reshape", "flatten", "cat", "stack", "pad", "flip", "repeat",
           "getitem", "gather", "index_select", "copy", "amax", "amin", "maximum", "minimum", "max_pool2d", "relu",
           "clamp", "abs", "neg"}  # fmt: skip


class Unsound(Exception):
    """Eager rejects the program, or its results are a matter of luck."""


def _has_negative_zero(x):
    return isinstance(x, torch.Tensor) and bool((np.signbit(x.numpy()) & (x.numpy() == 0)).any())


def _magnitude(x):
    return x.abs() if isinstance(x, torch.Tensor) and x.is_floating_point() else x


def _broadcasts_nothing(query, *others):
    is_empty = not all(x.numel() for x in (query, *others))
    return is_empty and torch.broadcast_shapes(*(x.shape[:-2] for x in (query, *others))) != query.shape[:-2]


@lru_cache
def _is_among(name, words):
    return name != "leaky_relu" and any(word in name for word in words)


class _Perturbed(TorchFunctionMode):
    """Computes with float64's precision and float32's range, and errs in the given direction."""

    def __init__(self, direction):
        super().__init__()
        self.direction, self.position = direction, 0

    def perturb(self, tensor):
        x = tensor.numpy()
        inexact = (x.view(np.int64) & _LOW_BITS) != 0
        if not inexact.any():
            return tensor
        if x.size > _LARGEST:
            raise Unsound
        self.position = (self.position + 61) % _LARGEST
        x *= 1 + _NOISE[self.position : self.position + x.size].reshape(x.shape) * self.direction * inexact
        narrow = x.astype(np.float32)
        np.copyto(x, narrow, where=np.isinf(narrow) | (np.abs(narrow) < _SMALLEST_NORMAL))
        return tensor

    def _err_where_cancelled(self, sums, magnitudes):
        """Equal terms get no noise, so what is left of them could have one sign in both runs."""
        is_residue = (sums != 0) & (np.abs(sums) < _RESIDUE * magnitudes) & np.isfinite(magnitudes)
        np.copyto(sums, self.direction * _ROUNDING * magnitudes, where=is_residue)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = function.__name__
        if name.startswith("quantize"):
            args = args[0].float(), *args[1:]
        if name in ("long", "int", "quantize_per_tensor") and not (args[0].double().abs() < 2**31).all():
            raise Unsound  # C++ leaves this cast undefined.
        if name.startswith("conv") and not args[1].isfinite().all():
            raise Unsound  # A kernel may skip its padding, or multiply it by the weight.
        if name == "interpolate" and kwargs.get("mode") == "bilinear" and not args[0].isfinite().all():
            raise Unsound  # A weight may round to 0, and then makes NaN of an infinity.
        if "attention" in name and _broadcasts_nothing(*args[:3]):
            raise Unsound  # Eager then skips the broadcast, which its own rule for shapes makes.
        if "attention" in name and not args[1].numel() and not args[0].isfinite().all():
            raise Unsound  # Eager adds 0 times the sum of all queries, which its own formula does not.
        any_zero = _is_among(name, _FORMULAS) or (_is_among(name, _SELECTIONS) and any(map(_has_negative_zero, args)))
        # PyTorch's own kernels for attention differ on NaN.
        with sdpa_kernel(SDPBackend.MATH) if "attention" in name else nullcontext():
            result = function(*args, **kwargs or {})
        if not isinstance(result, torch.Tensor) or result.dtype not in (torch.float32, torch.float64):
            return result
        is_written = name.endswith("_") and not name.endswith("__")
        if not is_written and result.dtype is torch.float64 and _shares_memory(result, args):
            return result
        result = result.double()
        if name in _SUMS:
            self._err_where_cancelled(result.numpy(), function(*map(_magnitude, args), **kwargs or {}).numpy())
        if any_zero:
            np.copyto(result.numpy(), 0.0 * self.direction, where=result.numpy() == 0)
        return result if name.strip("_") in _COPIES else self.perturb(result)


def _shares_memory(result, args):
    first = args[0] if args else None
    return isinstance(first, torch.Tensor) and result.untyped_storage().data_ptr() == first.untyped_storage().data_ptr()


@np.errstate(all="ignore")
def agree(x, other, tolerance):
    """Whether two arrays have the same infinities and NaN, and are close elsewhere. Only floats may differ at all."""
    if x.shape != other.shape:
        return False
    same = x == other
    if same.all() or x.dtype.kind != "f":
        return bool(same.all())
    scale = np.abs(x).max(initial=1, where=np.isfinite(x))
    return bool((same | (np.abs(x - other) <= tolerance * scale) | (np.isnan(x) & np.isnan(other))).all())


@lru_cache(256)
def _compiled(line):
    return compile(line, "<step>", "exec")


class Runs:
    """The variables of a graph after its lines so far, for each of its calls. `scopes` has those in float32."""

    def __init__(self, graph):
        self._modes = [_Perturbed(1), _Perturbed(-1)]
        self.scopes = self._replayed(graph, None)
        self._perturbed = [self._replayed(graph, mode) for mode in self._modes]
        for name in ["state", *graph.inputs, *filter(None, map(assigned, graph.lines))]:
            self._check(name)

    def _replayed(self, graph, mode):
        scopes, state = [], _copy(graph.stored["state"], mode)
        weights = {name: _copy(x, mode) for name, x in graph.stored.items()}
        for call in graph.calls:
            inputs = {name: _copy(x, mode) for name, x in zip(graph.inputs, call, strict=True)}
            scopes.append(EAGER | weights | inputs | {"state": state})
            for line in graph.lines:
                _execute(line, scopes[-1:], mode)
            state = state.clone()
        return scopes

    def store(self, name, weight):
        for mode, scopes in zip([None, *self._modes], [self.scopes, *self._perturbed], strict=True):
            copy = _copy(weight, mode)
            for scope in scopes:
                scope[name] = copy

    def define(self, line):
        """Runs one more line, which writes to no tensor."""
        for mode, scopes in zip([None, *self._modes], [self.scopes, *self._perturbed], strict=True):
            _execute(line, scopes, mode)
        self._check(assigned(line))

    def _check(self, name):
        for scope, *others in zip(self.scopes, *self._perturbed, strict=True):
            x = scope[name].numpy()
            if x.ndim > _MOST_AXES or x.size > _LARGEST:
                raise Unsound
            if not all(agree(x, other[name].numpy(), _AGREEMENT) for other in others):
                raise Unsound

    def is_whole(self, name):
        """Whether the variable holds only whole numbers on every call, and not by the luck of a rounding."""
        for scope, *others in zip(self.scopes, *self._perturbed, strict=True):
            x = scope[name].double().numpy()
            if not all(np.array_equal(x, y, equal_nan=True) for y in (x.round(), *(o[name].numpy() for o in others))):
                return False
        return True


def _copy(tensor, mode):
    if mode is None or not tensor.is_floating_point():
        return tensor.clone()
    mode.position = tensor.numel()
    with np.errstate(all="ignore"):
        return mode.perturb(tensor.double())


def _execute(line, scopes, mode):
    try:
        with mode or nullcontext(), np.errstate(all="ignore"):
            for scope in scopes:
                if mode:  # So that a line meets the same noise whatever ran before it.
                    mode.position = zlib.crc32(line.encode())
                exec(_compiled(line), scope)
    except (RuntimeError, IndexError, ValueError, ZeroDivisionError, AssertionError) as error:
        raise Unsound from error
