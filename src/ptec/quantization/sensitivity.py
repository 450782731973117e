"""How much the model's results depend on each layer's, from gradients that sample the Fisher information."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ptec import ops
from ptec.ir import Node, Value
from ptec.quantization import interpreter
from ptec.quantization.links import passed_on
from ptec.quantization.matrices import Group, Matrix
from ptec.quantization.products import product
from ptec.quantization.rounding import nearest
from ptec.quantization.tape import Calls, Methods, Tape
from ptec.recipes import Format

_USUAL_SHARE = 0.99  # Of the rows. The others may be thousands of times as loud, and GPTQ all but cancels their error.


@dataclass(eq=False)
class Sensitivity:
    """Sums over all samples, for one group."""

    # For each matrix, the squared gradient at each of its outputs.
    outputs: dict[Matrix, Tensor]
    # By sample and input: for each time that the input is read, the squared gradient that each of its rows leads to.
    rows: dict[tuple[int, Value], list[Tensor]] = field(default_factory=dict)
    lookups: Tensor | None = None  # For a table: the Gram matrix of the gradients at the rows that were looked up.
    filter_loss: float = 0.0  # For a convolution: what 8 bits cost.

    def shares(self, matrix: Matrix) -> Tensor:
        """The part of the group's sensitivity that each row of the matrix has."""
        total = sum(float(squares.sum()) for squares in self.outputs.values())
        if self.outputs[matrix].any():
            return self.outputs[matrix] / total
        return torch.full((matrix.rows,), 1 / matrix.rows, dtype=torch.float32)


def emphases(gradients: Tensor, norms: Tensor) -> Tensor:
    """The factor for each row of an input, from the squares of its gradient and its norm.

    Their product is the row's share of the loss. Taken as it is, a few rows would count for all, so it is tempered.
    """
    shares = (gradients.double() * norms).nan_to_num(0, 0, 0)
    if not shares.any():
        return torch.zeros_like(norms)
    shares = shares.clamp(max=shares[shares > 0].sort().values[int(_USUAL_SHARE * (shares.count_nonzero() - 1))])
    tempered = shares.sqrt() * (shares.sum() / shares.sqrt().sum())
    return (tempered / norms).sqrt().float().nan_to_num(0, 0, 0)


def _rounded_images(x: Tensor) -> Tensor:
    """As XNNPACK rounds the input of a convolution: to 8 bits, with a grid for each image."""
    axes = tuple(range(1, x.ndim))
    step = ((x.amax(axes, True).clamp(min=0) - x.amin(axes, True).clamp(max=0)) / 255).clamp(min=1e-30)
    return (x / step).round() * step


def _probe(output: Tensor, is_logits: bool, random: torch.Generator) -> Tensor:
    """A random gradient whose covariance is the curvature of the error: KL for logits, else the relative square."""
    signs = torch.empty_like(output).bernoulli_(0.5, generator=random).mul_(2).sub_(1)
    if not is_logits:
        finite = output.nan_to_num(0, 0, 0)
        return signs.mul_(output.isfinite()).div_(finite.norm().clamp(min=1e-20))
    chances = output.softmax(-1).nan_to_num_(0)
    signs.mul_(chances.sqrt())
    return signs.sub_(chances.mul_(signs.sum(-1, keepdim=True)))


class _Survey:
    def __init__(self, groups: Sequence[Group]) -> None:
        self.found = {
            group: Sensitivity({x: torch.zeros(x.rows, dtype=torch.float32) for x in group}) for group in groups
        }
        self.widest = 0  # The most elements that one group has read.
        self._elements: dict[Group, int] = defaultdict(int)
        self._sample = 0
        self._times: dict[Node, int] = defaultdict(int)
        self._rows: dict[tuple[Sensitivity, Value], list[Tensor]] = {}  # Of the current sample.
        self._anchor = torch.zeros((), requires_grad=True)  # Every watched result depends on it.
        self._overrides = {
            use: partial(self._watch, group, matrix, use) for group in groups for matrix in group for use in matrix.uses
        }

    def _watch(self, group: Group, matrix: Matrix, node: Node, *operands: Tensor, **attrs: Any) -> Tensor:
        result: Tensor = interpreter.meaning(node)(*operands, **attrs) + self._anchor
        found, x = self.found[group], operands[0].detach()
        if node.op is ops.TAKE:
            result.register_hook(partial(self._note_lookup, found, matrix, operands[1]))
        elif node.op is ops.CONV and x.numel():
            weight = nearest(operands[1], Format(8)).decoded()
            change = interpreter.meaning(node)(_rounded_images(x), weight, *operands[2:], **attrs) - result
            result.register_hook(partial(self._note_filter, found, change.detach()))
        elif node.op is ops.LINEAR:
            times = self._rows.setdefault((found, node.inputs[0]), [])
            if self._times[node] == len(times):
                times.append(x.new_zeros(x.shape[:-1].numel()))
                self._elements[group] += x.numel()
                self.widest = max(self.widest, self._elements[group])
            result.register_hook(partial(self._note_layer, found, matrix, times[self._times[node]]))
            self._times[node] += 1
        return result

    @staticmethod
    def _note_lookup(found: Sensitivity, matrix: Matrix, index: Tensor, gradient: Tensor) -> None:
        columns = gradient.float().nan_to_num(0, 0, 0).flatten(0, -2).T
        if all(use.op is ops.TAKE for use in matrix.uses):  # A tied layer tells of every row, and so tells more.
            found.outputs[matrix].index_add_(0, index, columns.square().sum(0))
        found.lookups = product(columns, columns) + (0 if found.lookups is None else found.lookups)

    @staticmethod
    def _note_filter(found: Sensitivity, change: Tensor, gradient: Tensor) -> None:
        found.filter_loss += float((change * gradient).nan_to_num_(0, 0, 0).square_().sum())

    @staticmethod
    def _note_layer(found: Sensitivity, matrix: Matrix, rows: Tensor, gradient: Tensor) -> None:
        squares = gradient.reshape(-1, matrix.rows).square().nan_to_num_(0, 0, 0)
        found.outputs[matrix] += squares.sum(0)
        if len(rows) == len(squares):
            rows += squares.sum(1)

    def _keep_rows(self) -> None:
        """In one block. Many small ones, left between the sample's large tensors, would fragment the heap."""
        parts = [rows for times in self._rows.values() for rows in times]
        kept = iter(torch.cat(parts).split(list(map(len, parts))) if parts else ())
        for (found, value), times in self._rows.items():
            found.rows[self._sample, value] = [next(kept) for _ in times]
        self._rows.clear()

    def add(self, methods: Methods, calls: Calls, scores: bool) -> None:
        self._differentiate(methods, calls, scores)
        self._keep_rows()
        self._times.clear()
        self._sample += 1

    def _differentiate(self, methods: Methods, calls: Calls, scores: bool) -> None:
        random = torch.Generator().manual_seed(self._sample)
        with torch.enable_grad():
            outputs = Tape(methods, calls, self._overrides).outputs()
        passed = passed_on(calls)
        probes: dict[Tensor, Tensor] = {}
        for at, (call, found) in enumerate(zip(calls, outputs, strict=True)):
            has_logits = scores and call.method == calls[-1].method
            for index, x in enumerate(found[:1] if has_logits else found):
                if x.requires_grad and x.numel() and (at, index) not in passed:
                    probes[x] = _probe(x.detach(), has_logits and x.ndim > 0, random)
        # Without gradients, as when a model returns only indices, every row and layer counts alike.
        if probes:
            torch.autograd.backward(list(probes), list(probes.values()))


def measure(
    methods: Methods,
    groups: Sequence[Group],
    samples: Sequence[Calls],
    scores: bool,
    most_elements: int,
    show: Callable[[str], None],
) -> tuple[dict[Group, Sensitivity], Sequence[Calls]]:
    """Also gives the samples that were used: as many as keep the inputs of one layer within `most_elements`."""
    survey = _Survey(groups)
    for count, calls in enumerate(samples, 1):
        show(f"Measuring sensitivity: sample {count} of {len(samples)}")
        survey.add(methods, calls, scores)
        if survey.widest > most_elements:
            return survey.found, samples[:count]
    return survey.found, samples
