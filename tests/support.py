"""Compiling small models, and comparing them with eager on the real runtime."""

import copy

import torch
from executorch.extension.pybindings import portable_lib
from executorch.runtime import Runtime
from torch.utils._pytree import tree_leaves, tree_map_only

import ptec
from ptec.analysis.verify import verify
from ptec.passes.runner import verifying
from ptec.pte import reader
from ptec.pte.model import DelegateCall, KernelCall
from tests import arm
from tests.weight_cache import weight_cache

BACKENDS = ("xnnpack", "portable")

torch.set_num_threads(1)
portable_lib._unsafe_reset_threadpool(1)


class Wrapped(torch.nn.Module):
    """A function as a module, with all of its arguments as one tuple."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *x):
        return self.function(*x)


def cloned(tree):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), tree)


def exported(model, example, dims=None):
    """`model` is a module or a function. `dims` has one entry for each argument."""
    if not isinstance(model, torch.nn.Module):
        model, dims = Wrapped(model), dims and (tuple(dims),)
    return ptec.export(model.eval(), cloned(tuple(example)), dynamic_shapes=dims)


def compiled(source, **options):
    """With the IR verified after every pass, and the file after it is written."""
    program = ptec.compile(source, _listeners=[verifying], **options)
    assert verify(reader.from_bytes(program.to_bytes())) == []
    return program


class OnWheel:
    """A file's contents, loaded from a buffer with the weight cache on, as an app on a phone may load them."""

    def __init__(self, contents):
        self._contents = contents
        self._loaded = Runtime.get().load_program(contents)
        with weight_cache():
            self._methods = {name: self._loaded.load_method(name) for name in sorted(self._loaded.method_names)}

    def run(self, method, inputs):
        # The wheel aborts on an empty tensor with other strides than the usual ones, whatever the file.
        inputs = [torch.empty(x.shape, dtype=x.dtype) if torch.is_tensor(x) and not x.numel() else x for x in inputs]
        return list(self._methods[method].execute(inputs))


class Loaded:
    """A program on the runtime: the wheel's, or with `pytest --cpu` that of an Arm core. Calling it runs `forward`."""

    def __init__(self, program):
        self.program = program
        contents = program.to_bytes()
        self._runtime = arm.OnArm(contents, arm.CORE, arm.LOADER) if arm.CORE else OnWheel(contents)

    def run(self, method, *arguments):
        return self._runtime.run(method, tree_leaves(arguments))

    def __call__(self, *arguments):
        return self.run("forward", *arguments)


def assert_same(got, want, tolerance=1e-4):
    """`tolerance` is a share of max(1, the largest magnitude in eager's tensor)."""
    assert len(got) == len(want)
    for ours, theirs in zip(got, want, strict=True):
        if not isinstance(theirs, torch.Tensor):
            assert (type(ours), ours) == (type(theirs), theirs)
        elif theirs.is_floating_point() and theirs.numel():
            scale = max(1.0, theirs.double().nan_to_num(0, 0, 0).abs().max().item())
            torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance * scale, equal_nan=True)
        else:
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def check(model, *calls, dims=None, backends=BACKENDS, tolerance=1e-4, **options):
    """Exports on the first call, and runs all calls on one loaded method of each backend. Gives the last of those."""
    calls = [call if isinstance(call, tuple) else (call,) for call in calls]
    program = exported(model, calls[0], dims)
    eager, expected = copy.deepcopy(model), []
    for call in calls:
        after = cloned(call)
        with torch.no_grad():
            expected.append(cloned(tree_leaves(eager(*after))) + tree_leaves(after))
    for backend in backends:
        method = Loaded(compiled(program, backend=backend, **options))
        for call, want in zip(calls, expected, strict=True):
            after = cloned(call)
            assert_same(method(*after) + tree_leaves(after), want, tolerance)
    return method


def instructions(program):
    """The kernel of each call that the first method makes, or "delegate". Scalar arithmetic and guards are left out."""
    calls = program._executable.methods[0].instructions
    names = [
        c.operator if isinstance(c, KernelCall) else "delegate"
        for c in calls
        if isinstance(c, KernelCall | DelegateCall)
    ]
    return [name for name in names if not name.endswith((".Scalar", "sym_size.int"))]
