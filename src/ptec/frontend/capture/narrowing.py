"""Warning of a `Dim.AUTO` or `Dim.DYNAMIC` to which export has silently left fewer sizes than it was given."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.export.dynamic_shapes import _combine_args, _DimHint, _DimHintType, _tree_map_with_path
from torch.export.graph_signature import InputKind
from torch.utils._pytree import tree_leaves

from ptec.frontend.capture.patches.guard_lines import line_of
from ptec.frontend.graphs import input_nodes
from ptec.frontend.messages import warn
from ptec.frontend.symbolic import range_of

_MOST_LISTED = 8
_NEIGHBOURS = (1, 2, -1)  # Steps from the example's size, at which a condition such as `n % 4 == 0` shows.


def _hints(model: torch.nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any) -> dict[int, dict[int, _DimHint]]:
    """By the id of the example tensor, and by axis."""
    if isinstance(dynamic_shapes, torch.export.ShapesCollection | torch.export.AdditionalInputs):
        dynamic_shapes = dynamic_shapes.dynamic_shapes(model, args, kwargs)  # type: ignore[no-untyped-call]
    found: dict[int, dict[int, _DimHint]] = {}

    def note(_: Any, example: Any, dims: Any) -> None:
        if isinstance(example, torch.Tensor) and dims:
            axes = dims.items() if isinstance(dims, dict) else enumerate(dims)
            hints = {axis % example.dim(): dim for axis, dim in axes if isinstance(dim, _DimHint)}
            found[id(example)] = {axis: hint for axis, hint in hints.items() if hint.type is not _DimHintType.STATIC}

    given: Any = _combine_args(model, args, kwargs)
    given = type(dynamic_shapes)(given.values()) if isinstance(dynamic_shapes, list | tuple) else given
    _tree_map_with_path(note, given, dynamic_shapes, tree_name="inputs")
    return found


def _rejects(guard: sympy.Basic, symbol: sympy.Symbol, size: int) -> bool:
    with suppress(ZeroDivisionError):
        return guard.xreplace({symbol: sympy.Integer(size)}) is sympy.false
    return False


def _blamed(env: Any, symbol: sympy.Symbol, size: int) -> str | None:
    """The line that rules `size` out, as the end of a sentence. None if nothing does."""
    aliases = {other: symbol for other, value in env.replacements.items() if value == symbol}
    guards = [guard.expr for guard in env.guards if _rejects(guard.expr.xreplace(aliases), symbol, size)]
    guards.sort(key=lambda guard: isinstance(guard, sympy.Ne))  # Most of those only say that a size is not 1.
    line = next(filter(None, (line_of(env, guard) for guard in guards)), "")
    return (line and f", by {line}") if guards else None


def _fixed(env: Any, size: Any) -> str:
    example = int(size)
    if example < 2:
        return f"is fixed at {example}, as any size under 2 in an example is"
    symbols = [size.node._expr] if isinstance(size, torch.SymInt) else []
    symbols += [symbol for symbol, value in env.replacements.items() if value == example]
    return f"is fixed at {example}{next(filter(None, (_blamed(env, s, example + 1) for s in symbols)), '')}"


def _limits(program: ExportedProgram, size: torch.SymInt, hint: _DimHint) -> Iterator[str]:
    env: Any = size.node.shape_env
    if not (symbol := size.node.expr).is_Symbol:  # It follows another axis.
        return
    lo, hi = range_of(program.range_constraints[symbol])
    if lo > max(2, hint.min or 0):
        yield f"must be at least {lo}{_blamed(env, symbol, lo - 1) or ''}"
    if hi < (math.inf if hint.max is None else hint.max):
        yield f"must be at most {hi}{_blamed(env, symbol, hi + 1) or ''}"
    for other in (size.node.hint + step for step in _NEIGHBOURS):
        if max(lo, 2) <= other <= hi and (blame := _blamed(env, symbol, other)) is not None:
            yield f"can have only some sizes, such as {size.node.hint} but not {other}{blame}"
            return


def warn_if_narrowed(program: ExportedProgram, model: torch.nn.Module, dynamic_shapes: Any) -> None:
    args, kwargs = program.example_inputs
    hints = _hints(model, args, kwargs, dynamic_shapes) if dynamic_shapes else {}
    if not any(hints.values()):
        return
    inputs = [node for spec, node in input_nodes(program) if spec.kind is InputKind.USER_INPUT]
    findings = []
    for node, example in zip(inputs, tree_leaves((args, kwargs or {})), strict=True):
        for axis, hint in hints.get(id(example), {}).items():
            fake = node.meta["val"]
            size = fake.shape[axis]
            is_fixed = isinstance(size, int) or size.node.expr.is_number
            limits = [_fixed(fake.fake_mode.shape_env, size)] if is_fixed else _limits(program, size, hint)
            findings += [f"  {node.name}.shape[{axis}] {limit}" for limit in limits]
    if findings:
        more = [f"  and {len(findings) - _MOST_LISTED} more"] if len(findings) > _MOST_LISTED else []
        advice = "The file will reject other sizes. If that is meant, give the Dim these limits, or leave the axis out."
        warn("\n".join(["Export has narrowed sizes that were left to it:", *findings[:_MOST_LISTED], *more, advice]))
