"""The shapes of `lstsq`, which export gives up on because the size of the residuals depends on data."""

from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._subclasses.fake_impls import op_implementations_dict
from torch.fx.experimental.symbolic_shapes import sym_eq


def _shapes_only(mode: Any, _: Any, a: Tensor, known: Tensor, *__: Any, **options: Any) -> tuple[Tensor, ...]:
    """The residuals are given as empty. The rule refuses a model that reads them where they might not be."""
    *batch, rows, columns = a.shape
    driver = options.get("driver")
    is_vector = known.dim() == 1 or bool(sym_eq(tuple(known.shape), (*batch, rows)))
    with mode:
        solutions = torch.broadcast_shapes(batch, known.shape[: -1 if is_vector else -2])
        # As in eager, the solution is the top of LAPACK's matrix, which is stored by columns.
        stored = a.new_empty((*solutions, 1 if is_vector else known.shape[-1], torch.sym_max(rows, columns)))
        solution = stored.mT.narrow(-2, 0, columns)
        values = (*batch, torch.sym_min(rows, columns)) if driver in ("gelsd", "gelss") else (0,)
        rank = a.new_empty(batch, dtype=torch.int64)
        return solution.squeeze(-1) if is_vector else solution, a.new_empty(0), rank, a.new_empty(values)


def least_squares_shapes() -> AbstractContextManager[Any]:
    return mock.patch.dict(op_implementations_dict, {torch.ops.aten.linalg_lstsq.default: _shapes_only})
