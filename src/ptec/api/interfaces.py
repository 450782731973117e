"""Warning of methods that are right in themselves, but that an app cannot call as its author expects."""

from collections import defaultdict
from collections.abc import Iterator

from ptec.frontend.messages import listed, warn
from ptec.ir import Function

_BINDINGS = "ExecuTorch's Swift and Objective-C API aborts on that, and its Java API throws."


def _layouts(function: Function) -> Iterator[str]:
    for entry in function.inputs:
        if entry.dim_order:
            yield (
                f"The input {entry.name} of {function.name} is channels-last, because its example is, as after "
                "permute(2, 0, 1) of an image. The app must lay it out as NHWC, or the runtime may misread it. "
                "For an ordinary NCHW input, call .contiguous() on the example."
            )


def _unpassable(function: Function) -> Iterator[str]:
    """Both APIs can return a string, but neither can pass one."""
    for entry in function.inputs:
        if entry.value is None or isinstance(entry.value, str):
            yield (
                f"The input {entry.name} of {function.name} is {entry.value!r}, and every call must pass it. "
                f"{_BINDINGS} Leave it out of the example inputs, with a default value or a module that wraps this one."
            )
    empty = [str(at) for at, output in enumerate(function.outputs) if output.index is None and output.literal is None]
    if empty:
        fix = "Leave it out" if len(function.outputs) > len(empty) else "Return a tensor, a number or an empty tuple"
        yield f"The method {function.name} returns None as output {listed(empty)}. {_BINDINGS} {fix}."


def _shared_state(functions: list[Function]) -> Iterator[str]:
    users: dict[str, list[str]] = defaultdict(list)
    for function in functions:
        for parameter, state in function.states.items():
            if parameter.users or parameter in function.updates:
                users[state.name].append(function.name)
    shared = {name: methods for name, methods in users.items() if len(methods) > 1}
    if shared:
        methods = dict.fromkeys(method for sharers in shared.values() for method in sharers)
        yield (
            f"The methods {listed(methods)} share the state {listed(shared)}, which works only if the app gives them "
            "one arena, as C++ does with share_memory_arenas. Java and Swift cannot, so there each method has a state "
            "of its own. For those, use one method, or pass the state as an input and an output."
        )


def warn_about_interfaces(functions: list[Function]) -> None:
    for function in functions:
        for message in (*_layouts(function), *_unpassable(function)):
            warn(message)
    for message in _shared_state(functions):
        warn(message)
