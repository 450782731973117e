"""Rounding layer by layer. Each is fitted to what the rounded layers before it give, and undoes part of their error."""

from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ptec import ops
from ptec.ir import Node
from ptec.quantization import inputs, interpreter
from ptec.quantization.estimates import Basis
from ptec.quantization.matrices import Group, Matrix
from ptec.quantization.mixing import Mixing
from ptec.quantization.plan import Entry, Plan
from ptec.quantization.products import product
from ptec.quantization.rounding import Coded, Feedback, chunks, joined, nearest, rounding_share, some_rows
from ptec.quantization.sensitivity import Sensitivity
from ptec.quantization.tape import Calls, Methods, Tape
from ptec.recipes import Format

_CORRECTION = 0.6  # Of the earlier layers' error. Undoing all of it would fit only the samples.


class _Drift(NamedTuple):
    """How the rounded model's errors go with a layer's input."""

    of_input: Tensor
    of_residual: Tensor | None  # Of what the layer's result is added to.

    def corrected(self, weight: Tensor, mixing: Mixing, feedback: Feedback) -> Tensor:
        missing = product(weight, self.of_input.T) + (0 if self.of_residual is None else self.of_residual)
        return weight + _CORRECTION * mixing.undone(feedback.solved(mixing.of_inputs(missing)))


def _residual(layer: Node) -> tuple[Node, int] | None:
    """The sum that the layer's result goes into, and the position of its other operand, if that is made earlier."""
    value = layer.output
    while (user := value.only_user) and user.op is ops.RESHAPE and user.output.shape[-1:] == value.shape[-1:]:
        value = user.output
    if not user or user.op is not ops.ADD or user.inputs[0].shape != user.inputs[1].shape:
        return None
    position = int(user.inputs[0] is value)
    earlier, other = layer.previous, user.inputs[position].node
    while earlier is not other and layer.block and earlier is not layer.block.end:
        earlier = earlier.previous
    return (user, position) if earlier is other else None


def _error_with(wanted: list[Tensor], got: list[Tensor], rows: list[Tensor], factors: Tensor) -> Tensor | None:
    """None if the two models took different ways through the graph."""
    if not list(map(len, wanted)) == list(map(len, got)) == list(map(len, rows)):
        return None
    return inputs.correlation(list(map(torch.sub, wanted, got)), rows, factors)


def _encoded(weight: Tensor, format: Format, mixing: Mixing, feedback: Feedback | None) -> tuple[Coded, float]:
    """With the error of its result."""
    encode, norm = (feedback.rounded, feedback.norm) if feedback else (nearest, torch.linalg.norm)
    parts = (weight[: format.wide_rows], Format(8)), (weight[format.wide_rows :], format)
    coded = joined([encode(mixing.of_weights(rows), own) for part, own in parts if len(part) for rows in chunks(part)])
    tried = mixing.of_weights(some_rows(weight))
    change = Coded(some_rows(coded.codes), some_rows(coded.scales), coded.bits).decoded() - tried
    return coded, float(norm(change)) / max(float(norm(tried)), 1e-30)


class Rounder:
    """Runs the float model and the rounded one side by side on all samples."""

    def __init__(self, methods: Methods, samples: Sequence[Calls]) -> None:
        self.plan: Plan = {}
        self._methods = methods
        self._overrides: dict[Node, Any] = {}
        self._exact = [Tape(methods, calls, {}) for calls in samples]
        self._ours = [Tape(methods, calls, self._overrides) for calls in samples]
        self._decoded = lru_cache(maxsize=4)(lambda matrix: self.plan[matrix.key].decoded())

    def _run(self, node: Node, matrix: Matrix, *operands: Tensor, **attrs: Any) -> Tensor:
        if node.op is ops.TAKE:
            return self.plan[matrix.key].decoded(operands[1])
        result: Tensor = interpreter.meaning(node)(operands[0], self._decoded(matrix), *operands[2:], **attrs)
        return result

    def _keep(self, matrix: Matrix, entry: Entry) -> None:
        self.plan[matrix.key] = entry
        self._overrides.update((use, partial(self._run, use, matrix)) for use in matrix.uses)

    def _drift(self, group: Group, rows: list[Tensor], factors: Tensor) -> _Drift | None:
        exact = [x.rows for x in inputs.gather(self._methods, self._exact, group)]
        if (of_input := _error_with(exact, rows, rows, factors)) is None:
            return None
        [layer, *others] = (use for matrix in group for use in matrix.uses)
        if others or layer in self._methods.owners or not (found := _residual(layer)):
            return _Drift(of_input, None)
        wanted, got = (
            [x.reshape(-1, group[0].rows) for tape in tapes for x in tape.operands(*found)]
            for tapes in (self._exact, self._ours)
        )
        return _Drift(of_input, _error_with(wanted, got, rows, factors))

    def round_filter(self, matrix: Matrix, format: Format) -> None:
        weight = matrix.tensor()
        self._keep(
            matrix, Entry.of(matrix, format, nearest(weight, format), None, rounding_share(weight, format) ** 0.5)
        )

    def round_group(self, group: Group, formats: Mapping[Matrix, Format], basis: Basis, found: Sensitivity) -> None:
        (mixing, feedback), drift = basis, None
        if not feedback and (seen := inputs.gather(self._methods, self._ours, group)):
            rows, factors = [x.rows for x in seen], inputs.emphasis(seen, found)
            feedback = Feedback(mixing.of_gram(inputs.correlation(rows, rows, factors)), len(factors))
            drift = self._drift(group, rows, factors)
        for matrix, format in formats.items():
            weight = drift.corrected(matrix.tensor(), mixing, feedback) if drift and feedback else matrix.tensor()
            coded, error = _encoded(weight, format, mixing, feedback)
            self._keep(matrix, Entry.of(matrix, format, coded, mixing, error))
