"""Finding the model's own lines while PyTorch traces it, and keeping PyTorch's logs from the user."""

import io
import logging
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, redirect_stderr
from functools import cache
from itertools import dropwhile, starmap
from pathlib import PurePath
from typing import Any
from unittest import mock

from torch.fx.experimental.symbolic_shapes import ShapeEnv, uninteresting_files
from torch.fx.proxy import TracerBase

from ptec.frontend.origins import is_users


def users_line(frames: traceback.StackSummary) -> str:
    """The innermost line of the model, or else of the layer of PyTorch's that it called."""
    inside = frames[next((i for i, f in enumerate(frames) if f.name == "forward"), len(frames)) :]
    layers = [f for f in inside if is_users(f.filename)] or [f for f in inside if "nn" in PurePath(f.filename).parts]
    return f"{PurePath(layers[-1].filename).name}:{layers[-1].lineno} ({layers[-1].line})" if layers else ""


@contextmanager
def watching_sizes(lines: dict[str, str]) -> Iterator[None]:
    """Notes the line of the model at which each size is fixed or limited, since PyTorch's error does not."""
    original = ShapeEnv._log_guard

    def log_guard(env: ShapeEnv, prefix: str, guard: Any, *args: Any, **kwargs: Any) -> None:
        # The frame is kept in no local: the cycle would keep tensors alive, and export would lose track of them.
        stack = traceback.StackSummary.extract(traceback.walk_stack(sys._getframe()), lookup_lines=False)
        stack.reverse()
        sources = {s: env.var_to_sources[s][0].name for s in guard.free_symbols if env.var_to_sources.get(s)}
        names = {s: type(s)(env.source_name_to_debug_name.get(name, name)) for s, name in sources.items()}
        is_routine = getattr(guard, "rel_op", "") == "!=" and guard.rhs in (0, 1) and "Mod" not in str(guard)
        limits_an_input = names and not is_routine and "suppressed" not in prefix
        if limits_an_input and (line := users_line(stack)):
            named = guard.xreplace(names)
            text = f"{named.lhs} {named.rel_op} {named.rhs}" if hasattr(named, "rel_op") else str(named)
            lines.setdefault(text, line)
        original(env, prefix, guard, *args, **kwargs)

    with mock.patch.object(ShapeEnv, "_log_guard", log_guard):
        yield


def whole_stacks() -> AbstractContextManager[Any]:
    """Export records only frames named `forward`, which hides the line in any helper, and formats each anew."""
    original = TracerBase.create_node

    @cache
    def text(filename: str, line: int, name: str) -> str:
        return "" if filename in uninteresting_files() else traceback.format_list([(filename, line, name, None)])[0]

    def create_node(tracer: TracerBase, *args: Any, **kwargs: Any) -> Any:
        is_recording, tracer.record_stack_traces = tracer.record_stack_traces, False
        try:
            node = original(tracer, *args, **kwargs)
        finally:
            tracer.record_stack_traces = is_recording
        if is_recording and not node.stack_trace:
            places = [(f.f_code.co_filename, n, f.f_code.co_name) for f, n in traceback.walk_stack(sys._getframe(1))]
            inside = dropwhile(lambda place: place[2] != "forward", reversed(places))
            if stack := "".join(starmap(text, inside)).strip():
                node.stack_trace = stack
        return node

    return mock.patch.object(TracerBase, "create_node", create_node)


@contextmanager
def quiet() -> Iterator[None]:
    """PyTorch prints whole graphs and tracebacks on the way to errors that we report ourselves."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with redirect_stderr(io.StringIO()), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The tensor attributes? ")  # `Assignments` tells which of them matter.
            yield
    finally:
        logging.disable(level)
