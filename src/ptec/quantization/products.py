"""The matrix products that take most of a calibration's time."""

from typing import Any

import torch
from torch import Tensor

_LEAST_ROWS = 16  # With fewer, packing the other operand costs more than oneDNN saves.


def product(rows: Tensor, matrix: Tensor) -> Tensor:
    """`rows @ matrix.T`. On processors that are not Intel's, oneDNN takes half the time of PyTorch's default."""
    is_worthwhile = rows.numel() >= _LEAST_ROWS * rows.shape[-1] > 0 and matrix.numel() > 0
    if not is_worthwhile or rows.dtype is not torch.float32 or not torch.backends.mkldnn.is_available():
        return rows @ matrix.T
    flat = rows.reshape(-1, rows.shape[-1]).contiguous()
    matrix = matrix if matrix.T.is_contiguous() else matrix.contiguous()
    result: Tensor = torch.ops.mkldnn._linear_pointwise(flat, matrix, None, "none", [], "")
    return result.reshape(*rows.shape[:-1], len(matrix))


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, matrix: Tensor) -> Tensor:
        context.matrix = matrix
        return product(rows, matrix)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return product(gradients[0], context.matrix.T), None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.requires_grad:
        return torch.nn.functional.linear(x, weight, bias)
    result: Tensor = _Product.apply(x, weight) if x.requires_grad else product(x, weight)  # type: ignore[no-untyped-call]
    return result if bias is None else result + bias
