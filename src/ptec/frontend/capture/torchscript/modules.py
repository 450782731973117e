"""A plain module for each TorchScript one, with the same tensors under the same names."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake
from torch.utils._pytree import tree_leaves

from ptec.errors import ExportError
from ptec.frontend.capture.torchscript.source import translated
from ptec.frontend.symbolic import SYMBOLIC


class _Method:
    """Translated at its first use, since a graph holds those of all the methods that it calls."""

    def __init__(self, scripted: Any, owner: str) -> None:
        self._scripted, self._owner = scripted, owner

    @cached_property
    def _function(self) -> Any:
        return translated(self._scripted, self._owner)

    def __get__(self, module: nn.Module | None, kind: type | None = None) -> Any:
        return self._function.__get__(module, kind)


def _by_name(names: list[str]) -> property:
    """A recurrent layer lists its parameters, and export replaces those by name."""
    return property(lambda module: [getattr(module, name) for name in names])


def _with_constants(scripted: Any) -> Callable[[nn.Module, str], Any]:
    """Such as `out_features`. They cannot be listed."""

    def find(module: nn.Module, name: str) -> Any:
        try:
            return nn.Module.__getattr__(module, name)
        except AttributeError:
            if not scripted.hasattr(name):
                raise
            return scripted.getattr(name)

    return find


class _Twins:
    def __init__(self) -> None:
        self._modules: list[tuple[Any, nn.Module]] = []
        self._parameters: dict[int, tuple[Tensor, nn.Parameter]] = {}

    def _parameter(self, tensor: Tensor | None) -> nn.Parameter | None:
        if tensor is None or isinstance(tensor, nn.Parameter):
            return tensor
        return self._parameters.setdefault(id(tensor), (tensor, nn.Parameter(tensor, requires_grad=False)))[1]

    def of(self, scripted: Any) -> nn.Module:
        """`scripted` is the module as C++ has it."""
        for known, twin in self._modules:
            if known == scripted:
                return twin
        twin = self._made(scripted)
        self._modules.append((scripted, twin))
        return twin

    def _made(self, scripted: Any) -> nn.Module:
        kind = scripted._type().name()
        members: dict[str, Any] = {name: _Method(scripted._get_method(name), kind) for name in scripted._method_names()}
        members["__getattr__"] = _with_constants(scripted)
        parameters = dict(torch._C.ParameterDict(scripted).items())  # type: ignore[attr-defined]
        buffers = dict(torch._C.BufferDict(scripted).items())  # type: ignore[attr-defined]
        children = dict(torch._C.ModuleDict(scripted).items())
        attributes = dict(torch._C._jit_debug_module_iterators(scripted)["named_attributes"])  # type: ignore[attr-defined]
        names = {id(tensor): name for name, tensor in parameters.items()}
        for name, value in attributes.items():
            if isinstance(value, torch.ScriptObject) and name not in children and not hasattr(value, "__obj_flatten__"):
                raise ExportError(
                    f"The TorchScript module {kind} keeps {name} in a native object, as quantized and mobile layers "
                    "do. Compile the float model, and pass `quantize` to ptec."
                )
            if isinstance(value, list) and value and all(id(item) in names for item in value):
                members[name] = _by_name([names[id(item)] for item in value])
        twin: nn.Module = type(kind, (nn.Module,), members)()
        twin.training = False  # A frozen module does not say.
        twin._parameters.update({name: self._parameter(tensor) for name, tensor in parameters.items()})
        twin._buffers.update(buffers)
        twin._modules.update({name: self.of(child) for name, child in children.items()})
        taken = {*members, *parameters, *buffers, *children}
        vars(twin).update({name: value for name, value in attributes.items() if name not in taken})
        return twin

    def in_place_of(self, module: Any) -> nn.Module:
        """With its hooks, which only Python knows of."""
        twin = self.of(module._c)
        twin._forward_pre_hooks.update(module._forward_pre_hooks)
        twin._forward_hooks.update(module._forward_hooks)
        return twin


def _translating(kind: type, translate: Callable[[Any], Callable[..., Any]]) -> Any:
    original: Any = kind.__call__

    def call(scripted: Any, /, *args: Any, **kwargs: Any) -> Any:
        leaves = tree_leaves((args, kwargs))
        if any(is_fake(leaf) or isinstance(leaf, (*SYMBOLIC, nn.Module)) for leaf in leaves):
            return translate(scripted)(*args, **kwargs)
        return original(scripted, *args, **kwargs)

    return mock.patch.object(kind, "__call__", call)


def _scripted_children(module: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    for parent in module.modules():
        if not isinstance(parent, torch.jit.ScriptModule):
            yield from (
                (parent, n) for n, child in parent._modules.items() if isinstance(child, torch.jit.ScriptModule)
            )


@contextmanager
def as_python(model: nn.Module) -> Iterator[nn.Module]:
    """`model` or its twin, with no TorchScript in it. Scripted functions that it calls are translated as they come."""
    twins = _Twins()
    functions: dict[Any, Callable[..., Any]] = {}

    def function(scripted: Any) -> Callable[..., Any]:
        return functions.get(scripted) or functions.setdefault(scripted, translated(scripted))

    with ExitStack() as stack:
        stack.enter_context(_translating(torch._C.ScriptFunction, function))
        stack.enter_context(_translating(torch._C.ScriptMethod, lambda m: getattr(twins.of(m.owner), m.name)))
        for parent, name in list(_scripted_children(model)):
            stack.callback(parent._modules.__setitem__, name, parent._modules[name])
            parent._modules[name] = twins.in_place_of(parent._modules[name])
        yield twins.in_place_of(model) if isinstance(model, torch.jit.ScriptModule) else model
