"""Finding where a sample passes one method's result to another, as from an encoder to a decoder.

An error in the first method then counts by what it does to the last.
"""

from collections.abc import Sequence

from torch import Tensor

from ptec.quantization.tape import Calls, Methods, Tape

_ROUNDING = 1e-3  # The caller's copy comes from another run, which added in another order.


def _is_copy(given: Tensor, result: Tensor) -> bool:
    if not given.is_floating_point() or (given.dtype, given.shape) != (result.dtype, result.shape):
        return False
    return bool((given - result).norm() < _ROUNDING * result.norm())


def with_links(calls: Calls, outputs: Sequence[Sequence[Tensor]]) -> Calls:
    """`outputs` are the float model's, for at least the calls of other methods than the last."""
    results = {
        (at, index): result
        for at, (call, own) in enumerate(zip(calls, outputs, strict=False))
        for index, result in enumerate(own)
        if call.method != calls[-1].method
    }
    return [
        call._replace(
            links={
                position: source
                for position, given in enumerate(call.tensors)
                for source, result in results.items()
                if source[0] < at and _is_copy(given, result)
            }
        )
        for at, call in enumerate(calls)
    ]


def linked(methods: Methods, calls: Calls) -> Calls:
    others = [at for at, call in enumerate(calls) if call.method != calls[-1].method]
    return with_links(calls, Tape(methods, calls[: others[-1] + 1], {}).outputs()) if others else calls


def passed_on(calls: Calls) -> set[tuple[int, int]]:
    return {source for call in calls for source in call.links.values()}
