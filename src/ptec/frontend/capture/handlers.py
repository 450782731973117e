"""Operators that fail for some data, inside a `try` whose handler would go on. A file cannot catch their errors."""

import ast
from collections.abc import Iterator

import torch
from torch import fx
from torch._ops import OpOverload
from torch.export import ExportedProgram

from ptec.frontend.capture.rewriting.python.source import described, handlers_at, is_authors
from ptec.frontend.graphs import all_nodes
from ptec.frontend.origins import frames_of

_INDEXING = ("index", "gather", "scatter", "take", "put", "embedding", "one_hot", "bincount", "nll_loss", "cross_ent")
_FACTORING = ("cholesky", "inv", "solve", "lu_factor", "tensorinv", "tensorsolve", "multinomial")
_CHOOSING = ("select", "narrow", "max", "min", "argm", "amax", "amin", "topk", "kthvalue", "item")  # From too few.
_DIVIDING = ("floor_divide", "remainder", "fmod")
_UNRELATED = frozenset(("AttributeError", "ImportError", "KeyError", "ModuleNotFoundError", "NameError", "TypeError",
                        "NotImplementedError", "StopIteration", "ValueError", "ZeroDivisionError"))  # fmt: skip


def _has_size_from_data(x: object) -> bool:
    sizes = x.shape if isinstance(x, torch.Tensor) else (x,)
    return any(isinstance(size, torch.SymInt) and not size.node.has_hint() for size in sizes)


def _may_fail(node: fx.Node) -> bool:
    if not isinstance(node.target, OpOverload):
        return False
    name = node.target.overloadpacket.__name__.removeprefix("linalg_")
    operands = [x.meta.get("val") for x in node.all_input_nodes]
    if name.startswith(_DIVIDING):
        return len(operands) > 1 and not node.meta["val"].is_floating_point()
    if name.startswith(_CHOOSING):
        return any(map(_has_size_from_data, operands))
    return name.startswith(_INDEXING + _FACTORING) and not name.endswith("_ex")


def _recovers(handler: ast.ExceptHandler) -> bool:
    kinds = handler.type.elts if isinstance(handler.type, ast.Tuple) else [handler.type]
    is_unrelated = all(isinstance(kind, ast.Name) and kind.id in _UNRELATED for kind in kinds)
    return not is_unrelated and not isinstance(handler.body[-1], ast.Raise)


def _lines(program: ExportedProgram) -> Iterator[str]:
    for node in filter(_may_fail, all_nodes(program.graph_module)):
        own = [(filename, line) for filename, line in frames_of(node) if is_authors(filename)]
        if any(_recovers(handler) for frame in own for handler in handlers_at(*frame)):
            yield described(*own[-1])


def uncaught_errors(program: ExportedProgram) -> list[str]:
    """A warning for each such line."""
    return [
        f"{line} can raise an error for some data, and is inside a `try`. The file cannot catch it, and fails such a "
        "call. Test the data with an `if` first, or use a form that does not raise, such as torch.linalg.cholesky_ex."
        for line in dict.fromkeys(_lines(program))
    ]
