"""Dataclasses as inputs and outputs. Export sees each as a dictionary of its fields, so nothing is registered."""

import copy
import dataclasses
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from enum import Enum
from typing import Any

import torch
from torch.export.dynamic_shapes import _combine_args
from torch.utils import _pytree as pytree

# A field with such a value is no input or output of the file.
_LEFT_OUT = (type(None), Enum, torch.dtype, torch.device)


def _is_record(leaf: Any) -> bool:
    return dataclasses.is_dataclass(leaf) and not isinstance(leaf, type) and pytree.tree_is_leaf(leaf)


def holds_records(tree: Any) -> bool:
    return any(map(_is_record, pytree.tree_leaves(tree)))


def _fields(record: Any) -> dict[str, Any]:
    """With the tensors that `__post_init__` adds, which would otherwise be taken for constants."""
    fields = {field.name: getattr(record, field.name, None) for field in dataclasses.fields(record)}
    for name, value in getattr(record, "__dict__", {}).items():
        if any(isinstance(leaf, torch.Tensor) or _is_record(leaf) for leaf in pytree.tree_leaves(value)):
            fields.setdefault(name, value)
    return {name: value for name, value in fields.items() if not isinstance(value, _LEFT_OUT)}


def as_dicts(tree: Any) -> Any:
    if not holds_records(tree):
        return tree
    return pytree.tree_map(lambda leaf: as_dicts(_fields(leaf)) if _is_record(leaf) else leaf, tree)


def _rebuilt(example: Any, plain: Any) -> Any:
    """The inverse of `as_dicts`. No constructor runs, since the example's has done its work already."""

    def rebuild(leaf: Any, given: Any) -> Any:
        if not _is_record(leaf):
            return given
        record = copy.copy(leaf)
        for name, value in _rebuilt(_fields(leaf), given).items():
            object.__setattr__(record, name, value)
        return record

    return pytree.tree_map(rebuild, example, plain)


def _mirrored(example: Any, dims: Any) -> Any:
    """A dataclass's sizes may be given as one of its class, as a dictionary by field, or as a list."""
    if dims is None:
        return pytree.tree_map(lambda _: None, as_dicts(example))
    if _is_record(example):
        example = _fields(example)
        if isinstance(dims, list | tuple) and len(dims) == len(example):
            dims = dict(zip(example, dims, strict=True))
        elif _is_record(dims):
            dims = {name: getattr(dims, name, None) for name in example}
        elif isinstance(dims, dict):
            dims = dict.fromkeys(example) | dims
    if isinstance(example, dict) and type(dims) is dict:
        return {key: _mirrored(example.get(key), value) for key, value in dims.items()}
    if isinstance(example, list | tuple) and type(dims) in (list, tuple) and len(dims) == len(example):
        return type(dims)(map(_mirrored, example, dims))
    return dims


def dims_for_dicts(model: torch.nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any) -> Any:
    if not dynamic_shapes or not holds_records((args, kwargs)):
        return dynamic_shapes
    by_name = _combine_args(model, args, kwargs)
    return _mirrored(by_name if isinstance(dynamic_shapes, dict) else list(by_name.values()), dynamic_shapes)


@contextmanager
def taking_dicts(model: torch.nn.Module, examples: tuple[Any, Any] | None) -> Iterator[None]:
    """Within, `model` takes and gives dictionaries. `examples` are its args and kwargs, if those hold dataclasses."""
    depth = 0  # A model may call itself.

    def enter(_: Any, args: Any, kwargs: Any) -> Any:
        nonlocal depth
        if torch.compiler.is_dynamo_compiling():
            if examples:
                raise NotImplementedError("strict mode takes only registered dataclasses")
            return None
        depth += 1
        return _rebuilt(examples, (args, kwargs)) if examples and depth == 1 else None

    def leave(_: Any, __: Any, outputs: Any) -> Any:
        nonlocal depth
        if torch.compiler.is_dynamo_compiling():
            return None
        depth -= 1
        return None if depth else as_dicts(outputs)

    with ExitStack() as stack:
        if not isinstance(model, torch.jit.ScriptModule):
            stack.enter_context(model.register_forward_pre_hook(enter, prepend=True, with_kwargs=True))
            stack.enter_context(model.register_forward_hook(leave, always_call=True))
        yield
