"""Keeping recurrent layers whole, with symbolic length and batch, while PyTorch exports.

Export finds the shapes of `aten.lstm` and its kin by unrolling them, which fixes the length. For as long as it
runs, they are given a stand-in that has the right shapes and no loop. The graph records only the operator itself.
This is the one place that touches PyTorch's private dispatch tables.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._decomp import global_decomposition_table
from torch._dynamo import config as dynamo_config
from torch._subclasses.fake_tensor import is_fake

from ptec.frontend.capture.patches.packed import check_batch

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def _stand_in(op: Any) -> Any:
    def shapes_only(x: Tensor, state: Any, weights: list[Tensor], *options: Any) -> Any:
        states = list(state) if isinstance(state, list | tuple) else [state]
        if not any(map(is_fake, [x, *states, *weights])):
            return op._op_dk(_COMPOSITE, x, state, weights, *options)
        *_, bidirectional, batch_first = options
        steps, batch = (x.shape[1], x.shape[0]) if batch_first else x.shape[:2]
        torch._check(batch == states[0].shape[1])
        directions = 2 if bidirectional else 1
        output = x.new_zeros(steps, batch, states[0].shape[2] * directions)
        return output.transpose(0, 1) if batch_first else output, *(x.new_zeros(s.shape) for s in states)

    return shapes_only


def _packed_stand_in(op: Any) -> Any:
    def shapes_only(data: Tensor, batch_sizes: Tensor, state: Any, weights: list[Tensor], *options: Any) -> Any:
        states = list(state) if isinstance(state, list | tuple) else [state]
        if not any(map(is_fake, [data, *states, *weights])):
            return op._op_dk(_COMPOSITE, data, batch_sizes, state, weights, *options)
        for each in states:
            check_batch(each.shape[1], data, batch_sizes)
        directions = 2 if options[-1] else 1
        output = data.new_zeros(data.shape[0], states[0].shape[2] * directions)
        return output, *(data.new_zeros(s.shape) for s in states)

    return shapes_only


@contextmanager
def whole_recurrent_layers() -> Iterator[None]:
    aten = torch.ops.aten
    layers = (aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu)
    stand_ins = {layer.input: _stand_in(layer.input) for layer in layers}
    stand_ins |= {layer.data: _packed_stand_in(layer.data) for layer in layers}
    with ExitStack() as stack:
        stack.enter_context(dynamo_config.patch(allow_rnn=True))  # For strict export, and the bodies of `cond`.
        for op, stand_in in stand_ins.items():
            stack.callback(op._dispatch_cache.clear)
            stack.enter_context(mock.patch.dict(op.py_kernels, {_COMPOSITE: stand_in}))
            op._dispatch_cache.clear()
        stack.enter_context(mock.patch.dict(global_decomposition_table["post_autograd"], stand_ins))
        yield
