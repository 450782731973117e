"""Runs one kernel on the installed runtime, and the same call in eager."""

import hashlib
import io
from dataclasses import replace
from importlib.metadata import version
from typing import NamedTuple

import torch
from executorch.extension.pybindings import portable_lib

from ptec.dtypes import DType
from ptec.pte import model
from ptec.pte.writer import write
from ptec.target import Target

INSTALLED = Target(version("executorch"))


class Described(NamedTuple):
    dtype: DType
    shape: tuple


class Random:
    """A tensor of the dtype under test, with no zeros. Wide integers are too large for float32, unless `small`."""

    def __init__(self, *shape, dtype=None, small=False, positive=False):
        self.shape, self.dtype, self.small, self.positive = shape, dtype, small, positive

    def draw(self, dtype, generator):
        dtype = self.dtype or dtype
        if dtype is torch.bool:
            return torch.rand(self.shape, generator=generator) < 0.5
        if dtype.is_floating_point or dtype.is_complex:
            values = torch.randn(self.shape, dtype=dtype, generator=generator)
            return values.abs() + 0.5 if self.positive else values
        top = 2**26 if dtype.itemsize >= 4 and not self.small else 6
        values = torch.randint(1, top, self.shape, generator=generator)
        if dtype.is_signed and not self.positive:
            values *= torch.randint(2, self.shape, generator=generator) * 2 - 1
        return values.to(dtype)


def overload(name):
    namespace, _, rest = name.partition("::")
    operator, _, suffix = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), operator), suffix or "default")


def _map(function, value):
    return tuple(_map(function, item) for item in value) if isinstance(value, tuple | list) else function(value)


def _dtype(dtype):
    return DType[str(dtype).removeprefix("torch.")]


def _describe(value):
    if isinstance(value, torch.Tensor):
        return Described(_dtype(value.dtype), tuple(value.shape))
    return _dtype(value) if isinstance(value, torch.dtype) else value


class Probe:
    """A call whose omitted arguments take their defaults. `expected` is None if eager rejects it."""

    def __init__(self, kernel, given, dtype):
        generator = torch.Generator().manual_seed(0)
        given = _map(lambda value: value.draw(dtype, generator) if isinstance(value, Random) else value, given)
        self.kernel, self.dtype = kernel, dtype
        schema = overload(kernel.functional or kernel.name)._schema
        defaults = [argument.default_value for argument in schema.arguments[len(given) : len(kernel.parameters)]]
        values = (*given, *_map(lambda value: value, defaults))
        self.arguments = {p.name: value for p, value in zip(kernel.parameters, values, strict=True)}
        try:
            self.expected = self._eager()
        except (RuntimeError, IndexError, ValueError, TypeError, AssertionError):
            self.expected = None

    def __repr__(self):
        return f"{self.kernel.name}{_map(_describe, tuple(self.arguments.values()))} for {self.dtype}"

    def _eager(self):
        kernel = self.kernel
        operator = overload(kernel.functional or kernel.name)
        named = {name: _map(lambda x: x.clone() if torch.is_tensor(x) else x, v) for name, v in self.arguments.items()}
        positional = [named.pop(argument.name) for argument in operator._schema.arguments if not argument.kwarg_only]
        if kernel.outs and not kernel.functional:
            shape = positional[0].shape if torch.is_tensor(positional[0]) else (0,)
            named["out"] = torch.empty(shape, dtype=self.dtype)
        result = operator(*positional, **named)
        return [result] if torch.is_tensor(result) else list(result)

    def refusal(self, dynamic=False):
        outputs = [_describe(tensor) for tensor in self.expected]
        if dynamic:
            outputs = [output._replace(shape=tuple(object() for _ in output.shape)) for output in outputs]
        return self.kernel.refusal({name: _map(_describe, value) for name, value in self.arguments.items()}, outputs)

    def run(self, dynamic=False, over=None):
        """The runtime's results. Dynamic outs start larger than they end. The first out lies `over` that argument."""
        program = _Program()
        slots = {p.name: program.add(self.arguments[p.name], p.type) for p in self.kernel.parameters}
        outs = [program.add_out(tensor, dynamic) for tensor in self.expected] if self.kernel.outs else []
        if over:
            values = program.method.values
            values[outs[0]] = replace(values[slots[over]], data=None)
        if not outs:
            tail, outs = [slots["self"]], [slots["self"]]
        elif self.kernel.outs[0].type == "Tensor[]":
            tail = [program.append(model.TensorList(tuple(outs)))] * 2
        else:
            tail = [*outs, outs[0] if len(outs) == 1 else program.append(model.TensorList(tuple(outs)))]
        assert len(slots) + len(tail) == self.kernel.argument_count
        return program.run(model.KernelCall(self.kernel.name, (*slots.values(), *tail)), outs)

    def check(self, **how):
        try:
            self._compare(self.run(**how))
        except (AssertionError, RuntimeError) as error:
            raise AssertionError(f"{self} differs from eager") from error

    def _compare(self, results):
        for actual, expected in zip(results, self.expected, strict=True):
            tolerance = 0
            if expected.is_floating_point() or expected.is_complex():
                tolerance = torch.finfo(expected.dtype).eps * (4 if expected.element_size() == 2 else 100)
            torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def run_primitive(kernel, arguments):
    program = _Program()
    slots = [program.add(value, "") for value in (*arguments, 0)]
    return program.run(model.KernelCall(kernel.name, tuple(slots)), slots[-1:])[0]


class _Program:
    """Every tensor is state, so that it can start from any bytes: outs start dirty."""

    def __init__(self):
        self.method = model.Method("forward", arenas=[64])

    def append(self, value):
        self.method.values.append(value)
        return len(self.method.values) - 1

    def _tensor(self, dtype, shape, contents, dynamic=False):
        data = model.Data(len(contents), hashlib.sha256(contents).hexdigest(), lambda: contents) if contents else None
        place = model.Allocation(1, self.method.arenas[0])
        self.method.arenas[0] += len(contents) // 64 * 64 + 64
        return self.append(model.Tensor(_dtype(dtype), tuple(shape), dynamic, allocation=place, data=data))

    def add_out(self, like, dynamic):
        shape = torch.Size(size + dynamic for size in like.shape)
        return self._tensor(like.dtype, shape, b"\x55" * (shape.numel() * like.element_size()), dynamic)

    def add(self, value, type):
        if torch.is_tensor(value):
            contents = value.flatten().view(torch.uint8).numpy().tobytes() if value.numel() else b""
            return self._tensor(value.dtype, value.shape, contents)
        if not isinstance(value, tuple):
            return self.append(_dtype(value).value if isinstance(value, torch.dtype) else value)
        if type.startswith(("float", "bool")):
            return self.append((model.DoubleList if type.startswith("float") else model.BoolList)(value))
        lists = {"Tensor[]": model.TensorList, "Tensor?[]": model.OptionalTensorList}
        items = tuple(-1 if item is None else self.add(item, "") for item in value)
        return self.append(lists.get(type, model.IntList)(items))

    def run(self, call, outputs):
        self.method.instructions, self.method.outputs = [call], outputs
        file = io.BytesIO()
        write(model.Executable([self.method]), file)
        contents = file.getvalue()
        return portable_lib._load_for_executorch_from_buffer(contents).forward([])
