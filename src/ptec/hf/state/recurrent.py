"""Short convolutions and recurrences, whose state does not grow with the text.

Each family in transformers has its own copy of a few functions, under the same names and with the same arguments.
While a `Step` runs, those here stand in for them. The arguments keep transformers' names, since it passes some by name.
"""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional

from ptec.hf import hub
from ptec.hf.state.step import CURRENT, Step


def _convolution(
    step: Step,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Tensor:
    """Of [1, channels, tokens]. The state is the last inputs, with the channels last as XNNPACK wants them."""
    channels, reach = weight.shape[0], (weight.shape[1] - 1) * dilation
    if reach:
        past = step.cache.buffer(step.next_name("convolution"), reach, channels)
        window = torch.cat([step.resumed(past), hidden_states[0].T])
        past.copy_(window.narrow(0, hidden_states.shape[2], reach))
        hidden_states = window.T[None]
    result = functional.conv1d(hidden_states, weight[:, None], bias, dilation=dilation, groups=channels)
    result = step.mixed(result, axis=2)
    return hub.require("transformers.activations").ACT2FN[activation](result) if activation else result


def _recur(
    step: Step,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    decays: Tensor,
    *,
    rates: Tensor | None = None,
    betas: Tensor | None = None,
) -> Tensor:
    state = step.cache.buffer(step.next_name("recurrence"), values.shape[1], keys.shape[2], values.shape[2])
    first = step.resumed(state)
    results, last = torch.ops.ptec.linear_attention(first, queries, keys, values, decays, rates, betas)
    state.copy_(last)
    return step.mixed(results, axis=0)


def _delta_rule(
    step: Step,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    """Of [1, tokens, heads, width]. `g` has a decay for each head, or for each channel of the keys."""
    if use_qk_l2norm_in_kernel:
        query, key = (x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6) for x in (query, key))
    decays = g[0, ..., None, None] if g.dim() == 3 else g[0, ..., None]
    return _recur(step, query[0] * query.shape[-1] ** -0.5, key[0], value[0], decays, betas=beta[0])[None], None


def _time_steps(dt: Tensor, bias: Tensor | None, softplus: bool) -> Tensor:
    dt = dt if bias is None else dt + bias
    return functional.softplus(dt) if softplus else dt


def _mamba_2(
    step: Step,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    **_: Any,
) -> Tensor:
    """Of [1, tokens, heads, width]."""
    x, times = hidden_states[0], _time_steps(dt[0], dt_bias, dt_softplus).clamp(*dt_limit)
    result = _recur(step, C[0], B[0], x * times[..., None], (times * A)[..., None, None])
    return (result if D is None else result + x * D[:, None])[None]


def _mamba(
    step: Step,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    **_: Any,
) -> Tensor:
    """Of [1, channels, tokens]. It is one head, with a decay for each element of the state."""
    x, times = hidden_states[0].T, _time_steps(dt[0].T, delta_bias, delta_softplus)
    result = _recur(step, C[0].T[:, None], B[0].T[:, None], (x * times)[:, None], times[:, None, None], rates=A.T)[:, 0]
    result = result if D is None else result + x * D
    return (result if z is None else result * functional.silu(z[0].T)).T[None]


_STAND_INS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _convolution,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _mamba_2,
    "mamba_selective_scan": _mamba,
}


def _during_steps(stand_in: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    """Another thread may be running a model of the same family."""

    def either(*args: Any, **kwargs: Any) -> Any:
        step = CURRENT.get()
        return stand_in(step, *args, **kwargs) if step else original(*args, **kwargs)

    return either


@contextmanager
def carried_recurrences(model: torch.nn.Module) -> Iterator[None]:
    sources = {sys.modules.get(type(layer).__module__) for layer in model.modules()}
    with ExitStack() as patches:
        for source in filter(None, sources):
            for name in _STAND_INS.keys() & vars(source).keys():
                patches.enter_context(
                    mock.patch.object(source, name, _during_steps(_STAND_INS[name], getattr(source, name)))
                )
        yield
