"""The fused layers that `torch.jit.trace` records under `no_grad`, in ordinary operators."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_BY_KEY = 1  # The kind of mask that has a row for each sequence, and none for each query.


def attention(query: Tensor, key: Tensor, value: Tensor, width: int, heads: int, *rest: Any) -> tuple[Tensor, Any]:
    weight, bias, out_weight, out_bias, mask, gives_weights, averages, mask_kind = rest
    q, k, v = (
        functional.linear(x, part, offset).unflatten(-1, (heads, -1)).transpose(1, 2)
        for x, part, offset in zip((query, key, value), weight.chunk(3), bias.chunk(3), strict=True)
    )
    scores = q @ k.mT * (width // heads) ** -0.5
    if mask is not None:
        scores = scores.masked_fill((mask[:, None, None] if mask_kind == _BY_KEY else mask).bool(), -torch.inf)
    shares = scores.softmax(-1)
    output = functional.linear((shares @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    return output, (shares.mean(1) if averages else shares) if gives_weights else None


def encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    *projections, is_gelu, norms_first, epsilon = rest[:7]
    first_norm, second_norm, widening, narrowing, (mask, mask_kind) = (rest[at : at + 2] for at in range(7, 17, 2))

    def attend(x: Tensor) -> Tensor:
        return attention(x, x, x, width, heads, *projections, mask, False, False, mask_kind)[0]

    def feed(x: Tensor) -> Tensor:
        wide = functional.linear(x, *widening)
        return functional.linear(functional.gelu(wide) if is_gelu else wide.relu(), *narrowing)

    for block, (scale, shift) in ((attend, first_norm), (feed, second_norm)):
        if norms_first:
            x = x + block(functional.layer_norm(x, [width], scale, shift, epsilon))
        else:
            x = functional.layer_norm(x + block(x), [width], scale, shift, epsilon)
    return x
