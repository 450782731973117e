"""What stands for a NumPy array or number that depends on the inputs, while export runs the model.

NumPy decides the element types, and `torch._numpy` does the work in operators that export records.
"""

import importlib
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ptec.frontend.symbolic import SYMBOLIC

_numpy: Any = importlib.import_module("torch._numpy")  # It has no types.

_IS_FLOAT64 = "_ptec_is_float64"  # On a SymFloat that NumPy made. Unlike Python's float, it widens a float32 array.


def _whole(rounding: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda x: torch.sym_float(rounding(x)) if isinstance(x, torch.SymFloat) else x


# These keep a size an expression of the inputs' sizes, so that it has a bound.
_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    "add": operator.add, "subtract": operator.sub, "multiply": operator.mul, "divide": operator.truediv,
    "floor_divide": operator.floordiv, "remainder": operator.mod, "power": operator.pow, "negative": operator.neg,
    "absolute": abs, "square": lambda x: x * x, "maximum": torch.sym_max, "minimum": torch.sym_min,
    "equal": operator.eq, "not_equal": operator.ne, "less": operator.lt, "less_equal": operator.le,
    "greater": operator.gt, "greater_equal": operator.ge, "sqrt": torch.sym_sqrt,
    "ceil": _whole(math.ceil), "floor": _whole(math.floor), "trunc": _whole(math.trunc), "rint": _whole(round),
}  # fmt: skip


def torch_type(dtype: Any) -> torch.dtype:
    return _numpy.dtype(np.dtype(dtype).name).torch_dtype  # type: ignore[no-any-return]


def _numpy_type(dtype: torch.dtype) -> np.dtype[Any]:
    return np.dtype(str(dtype).removeprefix("torch."))


def holds_symbols(x: Any) -> bool:
    """`np.array(x.shape)` is an array of objects, on which NumPy's own arithmetic works."""
    if type(x) is np.ndarray and x.dtype == object:
        x = x.tolist()
    return any(isinstance(leaf, SYMBOLIC) for leaf in _leaves(x))


def _leaves(x: Any) -> Iterator[Any]:
    if isinstance(x, list | tuple):
        for item in x:
            yield from _leaves(item)
    else:
        yield x


def is_traced(x: Any) -> bool:
    return holds_symbols(x) or any(type(leaf) is TracedArray for leaf in _leaves(x))


def is_float64(x: Any) -> bool:
    return hasattr(x, _IS_FLOAT64)


def _type_of(x: Any) -> Any:
    """A dtype, or Python's `int` or `float` for a number that takes the type of the array beside it."""
    if isinstance(x, SYMBOLIC) or type(x) in (bool, int, float):
        kind = x.node.pytype if isinstance(x, SYMBOLIC) else type(x)
        return np.dtype(kind) if kind is bool or is_float64(x) else kind
    if isinstance(x, Tensor):
        return _numpy_type(x.dtype)
    if isinstance(x, list | tuple):
        return np.result_type(*(np.dtype(_type_of(leaf)) for leaf in _leaves(x)))
    return _type_of(x.tolist()) if x.dtype == object else x.dtype


def tensor_of(x: Any, dtype: Any = None) -> Tensor:
    """As `np.asarray`, so it shares memory with an array of that type."""
    wanted = torch_type(_type_of(x) if dtype is None else dtype)
    if type(x) is TracedArray or isinstance(x, Tensor):
        return (x if isinstance(x, Tensor) else x.tensor).to(wanted)
    if isinstance(x, list | tuple):
        has_arrays = any(isinstance(leaf, Tensor | np.ndarray) for leaf in _leaves(x))
        return torch.stack([tensor_of(item, _numpy_type(wanted)) for item in x]) if has_arrays else _made(x, wanted)
    return _made(x.tolist() if isinstance(x, np.ndarray) and x.dtype == object else x, wanted)


def _made(data: Any, dtype: torch.dtype) -> Tensor:
    make: Any = torch.scalar_tensor if isinstance(data, SYMBOLIC) else torch.tensor
    return make(data, dtype=dtype)  # type: ignore[no-any-return]


def _is_number(x: Any) -> bool:
    return isinstance(x, (*SYMBOLIC, int, float, np.generic))


def _of_numbers(ufunc: np.ufunc, inputs: tuple[Any, ...], types: tuple[np.dtype[Any], ...]) -> Any:
    if ufunc.__name__ in _ON_NUMBERS and types[0] in (np.int64, np.float64):
        convert: Any = torch.sym_float if types[0] == np.float64 and ufunc is not np.divide else lambda x: x
        result = _ON_NUMBERS[ufunc.__name__](*(convert(x.item() if isinstance(x, np.generic) else x) for x in inputs))
    else:
        result = _of_arrays(ufunc, inputs, types).item()
    if isinstance(result, torch.SymFloat) and types[-1] == np.float64:
        result = torch.SymFloat(result.node)
        setattr(result, _IS_FLOAT64, True)
    return result


def _of_arrays(ufunc: np.ufunc, inputs: tuple[Any, ...], types: tuple[np.dtype[Any], ...]) -> Tensor:
    operands = [_numpy.ndarray(tensor_of(x, dtype)) for x, dtype in zip(inputs, types, strict=False)]
    return _counterpart(ufunc)(*operands).tensor.to(torch_type(types[-1]))  # type: ignore[no-any-return]


def apply_ufunc(_: Any, ufunc: Any, method: str, *inputs: Any, out: Any = None, **options: Any) -> Any:
    """The `__array_ufunc__` of traced arrays and of symbolic numbers."""
    if method != "__call__" or options or ufunc.nout != 1:
        raise NotImplementedError(f"this form of np.{ufunc.__name__} cannot be compiled; write it with torch")
    kinds = set(map(type, inputs))
    if TracedArray not in kinds and any(type(x) is np.ndarray and x.dtype == object for x in inputs):
        return ufunc(*(np.array(x, dtype=object) for x in inputs), out=out)
    types = ufunc.resolve_dtypes((*map(_type_of, inputs), None))
    if out is None and all(map(_is_number, inputs)):
        return _of_numbers(ufunc, inputs, types)
    result = _of_arrays(ufunc, inputs, types)
    if out is None:
        return result if any(isinstance(x, Tensor) for x in inputs) else TracedArray(result)
    if type(out[0]) is not TracedArray:
        raise NotImplementedError("a NumPy array that the inputs did not make is changed in place; make a new one")
    out[0].tensor.copy_(result)
    return out[0]


def _counterpart(function: Any) -> Any:
    """`np.linalg.norm` is `_numpy.linalg.norm`."""
    *_, package = getattr(function, "__module__", "numpy").split(".")
    found = getattr(getattr(_numpy, package) if package in ("linalg", "fft") else _numpy, function.__name__, None)
    if found is None:
        raise NotImplementedError(f"np.{function.__name__} of a tensor cannot be compiled; write it with torch")
    return found


def _unwrapped(x: Any) -> Any:
    if type(x) is TracedArray:
        return _numpy.ndarray(x.tensor)
    return x.name if isinstance(x, np.dtype) else x


def _wrapped(result: Any) -> Any:
    return pytree.tree_map_only(_numpy.ndarray, lambda x: TracedArray(x.tensor), result)


def _called(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    args, kwargs = pytree.tree_map(_unwrapped, (args, kwargs))
    return _wrapped(function(*args, **kwargs))


def _forwarded(name: str) -> Callable[..., Any]:
    return lambda *args: _called(getattr(_numpy.ndarray, name), *args)


class TracedArray(np.lib.mixins.NDArrayOperatorsMixin):
    __slots__ = ("tensor",)
    __array_ufunc__ = apply_ufunc
    __getitem__, __setitem__, __len__ = map(_forwarded, ("__getitem__", "__setitem__", "__len__"))
    __bool__, __int__, __float__ = map(_forwarded, ("__bool__", "__int__", "__float__"))

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance` sends the model down eager's path."""
        return np.ndarray

    @property
    def dtype(self) -> np.dtype[Any]:
        return _numpy_type(self.tensor.dtype)

    def __iter__(self) -> Iterator["TracedArray"]:
        return map(TracedArray, self.tensor)

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError("a tensor's values are passed to code that cannot be compiled; write it with torch")

    def __array_function__(self, function: Any, _: Any, args: Any, kwargs: Any) -> Any:
        return _called(_counterpart(function), *args, **kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        """An array may index a tensor. Arithmetic with one is NumPy's, as it is in eager."""
        if function not in (Tensor.__getitem__, Tensor.__setitem__):
            return NotImplemented
        return function(*pytree.tree_map_only(TracedArray, lambda x: x.tensor, args))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        found = getattr(_unwrapped(self), name)
        return (lambda *args, **kwargs: _called(found, *args, **kwargs)) if callable(found) else _wrapped(found)
