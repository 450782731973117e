"""Running a file whose backend the wheel lacks: the runtime does the part of the host, and Python the rest."""

import copy
import functools

import torch
from torch.utils._pytree import tree_leaves

from ptec import Program
from ptec.analysis.verify import verify
from ptec.ops import Weight
from ptec.pte import reader
from ptec.pte.model import DelegateCall, JumpFalse, KernelCall, MoveCall, Tensor
from ptec.vendors.edge import lowered_modules
from tests.support import Loaded


def as_traced(lowered, inputs):
    """What the partition computes, by the graph that its backend was given."""
    with torch.no_grad():
        return tree_leaves(lowered.original_module.module(check_guards=False)(*inputs))


def _add(method, value):
    method.values.append(value)
    return len(method.values) - 1


def _assignment(method, result, target):
    if not isinstance(result, torch.Tensor):
        return MoveCall(_add(method, result), target)
    order = method.values[target].dim_order
    weight = Weight.of(result.permute(order) if order else result)
    source = _add(method, Tensor(weight.type.dtype, tuple(result.shape), dim_order=order, data=weight.data))
    return KernelCall("aten::clone.out", (source, _add(method, None), target, target))


class Emulated:
    """`forward` is run up to each foreign call for its operands; then that call is replaced by its results."""

    def __init__(self, edge, evaluate=as_traced):
        self.buffer = edge.to_executorch().buffer
        self.executable = reader.from_bytes(self.buffer)
        assert verify(self.executable) == []
        self.method = self.executable.methods[0]
        self._lowered = {module.processed_bytes: module for module in lowered_modules(edge.exported_program())}
        self._evaluate = evaluate

    @functools.cached_property
    def calls(self):
        """By position, each call of a foreign delegate, with stock's module for it."""
        calls = {at: call for at, call in enumerate(self.method.instructions) if isinstance(call, DelegateCall)}
        blobs = {at: bytes(self.method.delegates[call.delegate].blob.read()) for at, call in calls.items()}
        return {at: (calls[at], self._lowered[blob]) for at, blob in blobs.items() if blob in self._lowered}

    def _run(self, inputs, results, outputs):
        method = copy.copy(self.method)
        method.values, method.outputs = list(method.values), list(outputs)
        never = _add(method, False)
        method.instructions = code = [*method.instructions, leave := JumpFalse(never, 0)]
        for at, (call, _) in self.calls.items():
            code[at] = JumpFalse(never, len(code)) if at in results else leave
            if at in results:
                targets = call.args[-len(results[at]) :]
                code += [*map(functools.partial(_assignment, method), results[at], targets), JumpFalse(never, at + 1)]
        leave.destination = len(code)
        kept = [call for call in code if isinstance(call, DelegateCall)]
        method.delegates = [method.delegates[call.delegate] for call in kept]
        method.instructions = [DelegateCall(kept.index(call), call.args) if call in kept else call for call in code]
        return Loaded(Program(type(self.executable)([method], self.executable.named_data)))(*inputs)

    def __call__(self, *inputs):
        results = {}
        for at, (call, lowered) in self.calls.items():
            signature = lowered.original_module.graph_signature
            assert len(call.args) == len(signature.user_inputs) + len(signature.user_outputs)
            operands = self._run(inputs, results, call.args[: len(signature.user_inputs)])
            results[at] = self._evaluate(lowered, operands)
        return self._run(inputs, results, self.method.outputs)
