"""`quantize="auto"`: measuring what each form would cost each layer, choosing, and rounding layer by layer."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ptec import ops
from ptec.ir import Function, Node
from ptec.quantization import inputs, interpreter, matrices, sensitivity
from ptec.quantization.allocation import Option, allocate
from ptec.quantization.matrices import Group, Matrix
from ptec.quantization.mixing import Mixing, balancing
from ptec.quantization.plan import Entry, Plan
from ptec.quantization.products import product
from ptec.quantization.rounding import Coded, Feedback, joined, nearest
from ptec.quantization.tape import Calls, Methods, Tape
from ptec.recipes import Format

_CORRECTION = (
    0.6  # The share of earlier layers' error that a layer tries to undo. All of it would fit the samples only.
)
_DAMPING = 2.5  # With as many rows as channels.
_LEAST_DAMPING = 0.1
_ROUNDING_NOISE = (6.5 / 255) ** 2 / 12  # Of an input that is rounded to 8 bits, as a share of its mean square.
_UNASKED_SPARE = 0.07  # Without a budget, the share of bytes that goes to the layers that need it most.
_LEAST_GAIN_OF_GROUPS = 0.2  # Of the whole loss. On many rows, XNNPACK takes 1.5 to 3 times as long with groups.
_TRIED_ROWS = 64
_CHUNK_ELEMENTS = 1 << 22
_MOST_INPUT_ELEMENTS = 1 << 26


class _Basis(NamedTuple):
    mixing: Mixing
    # A table is read before any other layer is rounded, so its statistics are kept from the float model.
    feedback: Feedback | None


def _chunks(weight: Tensor) -> Sequence[Tensor]:
    return torch.split(weight, _CHUNK_ELEMENTS // weight[0].numel() + 1)


def _feedback(gram: Tensor, mixing: Mixing, rows: int) -> Feedback:
    """The fewer the rows that were seen, the more it is like rounding to the nearest."""
    return Feedback(mixing.of_gram(gram), max(_LEAST_DAMPING, _DAMPING * len(gram) / max(rows, 1)))


def _rounding_share(weight: Tensor, format: Format) -> float:
    """The squared error of rounding, as a share of the squared weights."""
    errors = (nearest(weight, format).decoded() - weight).flatten(1).square().sum(1)
    return float((errors / weight.flatten(1).square().sum(1).clamp(min=1e-30)).mean())


def _some_rows(weight: Tensor) -> Tensor:
    return weight[:: len(weight) // _TRIED_ROWS + 1]


def _over_rows(energies: Tensor, format: Format, unit: dict[Format, float]) -> float:
    """The loss of a matrix, from each row's energy and each format's loss for a unit of it."""
    wide, rest = energies[: format.wide_rows], energies[format.wide_rows :]
    return float(wide.sum()) * unit[Format(8)] + float(rest.sum()) * unit[format]


def _entry(matrix: Matrix, coded: Coded | None, format: Format | None, mixing: Mixing | None, error: float) -> Entry:
    return Entry(coded, mixing, str(format or "float32"), matrix.size(format), error, format.wide_rows if format else 0)


def _residual(layer: Node) -> tuple[Node, int] | None:
    """The sum that the layer's result goes into, and the position of what it is added to."""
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


class Auto:
    """On functions that are prepared. It leaves them as they are."""

    def __init__(self, functions: Sequence[Function], show: Callable[[str], None]) -> None:
        self._functions, self._show = functions, show
        self._groups = matrices.grouped(functions)
        self._matrices = [matrix for group in self._groups for matrix in group]
        self._bases: dict[Group, _Basis] = {}
        self._options: dict[Matrix, list[Option]] = {}

    def smallest(self) -> Plan:
        """A plan as large as the smallest that calibration can give. Its codes mean nothing."""
        plan, random = {}, torch.Generator().manual_seed(0)
        for group in self._groups:
            mixing = None if group[0].is_filter else Mixing(torch.rand(group[0].width, generator=random) + 1)
            for matrix in group:
                format = matrix.formats[0]
                codes = torch.randint(-8, 8, matrix.weight.type.bounds, generator=random, dtype=torch.int8)
                scales = torch.rand(matrix.rows, 1, generator=random) + 1
                plan[matrix.key] = _entry(matrix, Coded(codes, scales, format.bits), format, mixing, 0)
        return plan

    def measure(self, samples: Sequence[Calls], scores: str | None) -> None:
        """`scores` is what the first output of a sample's last method scores, if it holds logits."""
        self._methods = Methods(self._functions, every_row=scores == "tokens")
        most = max(_MOST_INPUT_ELEMENTS, sum(matrix.rows * matrix.width for matrix in self._matrices) // 8)
        self._sensitivity, self._samples = sensitivity.measure(
            self._methods, self._groups, samples, scores is not None, most, self._show
        )
        tapes = [Tape(self._methods, calls, {}) for calls in self._samples]
        # A table may be tied to the last layer, and its inputs are there only once the others have run.
        for count, group in enumerate(sorted(self._groups, key=lambda group: any(m.is_table for m in group)), 1):
            self._show(f"Weighing the choices: layer {count} of {len(self._groups)}")
            if group[0].is_filter:
                self._options[group[0]] = self._priced(group[0], lambda _: self._sensitivity[group].filter_loss)  # noqa: B023
            else:
                self._weigh(group, inputs.gather(self._methods, tapes, group))
        self._price_unseen()

    def _priced(self, matrix: Matrix, loss: Callable[[Format], float]) -> list[Option]:
        options = [Option(f, matrix.size(f), loss(f)) for f in matrix.formats]
        return [*options, Option(None, matrix.size(None), 0.0)]

    def _weigh(self, group: Group, seen: list[inputs.Seen]) -> None:
        found, width = self._sensitivity[group], group[0].width
        rows = [x.rows for x in seen]
        gram = inputs.correlation(rows, rows, inputs.emphasis(seen, found)) if seen else torch.zeros(width, width)
        if found.lookups is not None:
            gram += found.lookups
        weights = {matrix: (matrix.tensor(), found.shares(matrix)) for matrix in group}
        columns = sum(_column_squares(weight, shares) for weight, shares in weights.values())
        assert isinstance(columns, Tensor)
        mixing = balancing(gram.diag(), columns) if gram.any() else balancing(torch.ones(width), columns)
        feedback = _feedback(gram, mixing, sum(map(len, rows)))
        self._bases[group] = _Basis(mixing, feedback if any(matrix.is_table for matrix in group) else None)
        noise = _ROUNDING_NOISE * float(gram.diag() @ mixing.gains.square())
        for matrix, (weight, shares) in weights.items():
            squares = torch.cat([(chunk / mixing.gains).square().mean(1) for chunk in _chunks(weight)])
            energies = shares * squares * bool(gram.any())
            tried = mixing.of_weights(_some_rows(weight))
            unit = {format: _rounding_share(tried, format) * feedback.remaining + noise for format in matrix.formats}
            losses = {format: _over_rows(energies, format, unit) for format in matrix.formats}
            self._options[matrix] = self._priced(matrix, losses.__getitem__)

    def _price_unseen(self) -> None:
        """Samples say nothing of a layer that none of them reaches, so it counts as one of the more sensitive."""
        known = sorted(x[-2].loss / x[-1].size for x in self._options.values() if x[-2].loss > 0)
        usual = known[len(known) * 3 // 4] if known else 1.0
        for matrix, options in self._options.items():
            if not options[-2].loss > 0:
                tried, at_eight_bits = _some_rows(matrix.tensor()), usual * matrix.size(None)
                shares = {format: _rounding_share(tried, format) + _ROUNDING_NOISE for format in matrix.formats}
                energies = torch.full([matrix.rows], at_eight_bits / shares[Format(8)] / matrix.rows)
                losses = {format: _over_rows(energies, format, shares) for format in matrix.formats}
                self._options[matrix] = self._priced(matrix, losses.__getitem__)

    def choose(self, spare: int | None) -> dict[Matrix, Format | None]:
        """`spare` is in bytes beyond the smallest plan. Without it, heads get 8 bits, and the rest a little over 4."""
        options, heads = self._options, set(filter(matrices.is_head, self._matrices))
        if spare is None:
            options = {matrix: choices[-2 if matrix in heads else 0 : -1] for matrix, choices in options.items()}
            spare = int(_UNASKED_SPARE * sum(options[matrix][0].size for matrix in options.keys() - heads))
        # A head mostly sees one row, and a lookup multiplies nothing.
        busy = {matrix for matrix in options if matrix not in heads and any(x.op is ops.LINEAR for x in matrix.uses)}
        ungrouped = {matrix: [x for x in options[matrix] if not (x.format and x.format.group)] for matrix in busy}
        best, fast = allocate(options, spare), allocate(options | ungrouped, spare)
        least, more = (sum(option.loss for option in chosen.values()) for chosen in (best, fast))
        chosen = best if least < (1 - _LEAST_GAIN_OF_GROUPS) * more else fast
        return {matrix: option.format for matrix, option in chosen.items()}

    def rounded(self, formats: dict[Matrix, Format | None]) -> Plan:
        """Each layer is fitted to the inputs that the layers before it give, now that they are rounded."""
        plan: Plan = {matrix.key: _entry(matrix, None, None, None, 0) for matrix in self._matrices}
        overrides: dict[Node, Callable[..., Tensor]] = {}
        decoded = lru_cache(maxsize=4)(lambda key: plan[key].decoded())
        exact, ours = ([Tape(self._methods, calls, x) for calls in self._samples] for x in ({}, overrides))
        for count, group in enumerate(sorted(self._groups, key=lambda group: not any(m.is_table for m in group)), 1):
            self._show(f"Rounding: layer {count} of {len(self._groups)}")
            chosen = {matrix: format for matrix in group if (format := formats[matrix])}
            if chosen:
                plan |= self._round_group(group, chosen, exact, ours)
            for matrix in chosen:
                overrides.update((use, partial(_run_rounded, use, plan, decoded, matrix)) for use in matrix.uses)
        return plan

    def _round_group(self, group: Group, formats: dict[Matrix, Format], exact: list[Tape], ours: list[Tape]) -> Plan:
        if group[0].is_filter:
            [(matrix, format)] = formats.items()
            error = _rounding_share(matrix.tensor(), format) ** 0.5
            return {matrix.key: _entry(matrix, nearest(matrix.tensor(), format), format, None, error)}
        mixing, feedback = self._bases[group]
        seen = [] if feedback else inputs.gather(self._methods, ours, group)
        rows, drift, residual = [x.rows for x in seen], None, None
        if seen:
            factors = inputs.emphasis(seen, self._sensitivity[group])
            feedback = _feedback(inputs.correlation(rows, rows, factors), mixing, len(factors))
            drift = _error_with([x.rows for x in inputs.gather(self._methods, exact, group)], rows, rows, factors)
            [layer, *others] = (use for matrix in group for use in matrix.uses)
            if not others and layer in self._methods.reads and (found := _residual(layer)):
                wanted, got = (
                    [x.flatten(0, -2) if x.ndim > 1 else x[None] for tape in tapes for x in tape.operands(*found)]
                    for tapes in (exact, ours)
                )
                residual = _error_with(wanted, got, rows, factors)
        plan = {}
        for matrix, format in formats.items():
            weight = matrix.tensor()
            if feedback and drift is not None:
                missing = product(weight, drift.T) + (0 if residual is None else residual)
                weight = weight + _CORRECTION * mixing.undone(feedback.solved(mixing.of_inputs(missing)))
            encode = feedback.rounded if feedback else nearest
            parts = (weight[: format.wide_rows], Format(8)), (weight[format.wide_rows :], format)
            coded = joined(
                [encode(mixing.of_weights(x), own) for part, own in parts if len(part) for x in _chunks(part)]
            )
            tried = mixing.of_weights(_some_rows(weight))
            change = Coded(_some_rows(coded.codes), _some_rows(coded.scales), coded.bits).decoded() - tried
            norm = feedback.norm if feedback else torch.linalg.norm
            plan[matrix.key] = _entry(
                matrix, coded, format, mixing, float(norm(change)) / max(float(norm(tried)), 1e-30)
            )
        return plan


def _column_squares(weight: Tensor, shares: Tensor) -> Tensor:
    chunks = _chunks(weight)
    parts = zip(shares.split([len(chunk) for chunk in chunks]), chunks, strict=True)
    return torch.stack([part @ chunk.square() for part, chunk in parts]).sum(0)


def _error_with(wanted: list[Tensor], got: list[Tensor], rows: list[Tensor], factors: Tensor) -> Tensor | None:
    """How the error in `got` goes with `rows`. None if the two models took different ways through the graph."""
    if not list(map(len, wanted)) == list(map(len, got)) == list(map(len, rows)):
        return None
    return inputs.correlation(list(map(torch.sub, wanted, got)), rows, factors)


def _run_rounded(
    node: Node, plan: Plan, decoded: Callable[[matrices.Key], Tensor], matrix: Matrix, *operands: Tensor, **attrs: Any
) -> Tensor:
    if node.op is ops.TAKE:
        return plan[matrix.key].decoded(operands[1])
    result: Tensor = interpreter.meaning(node)(operands[0], decoded(matrix.key), *operands[2:], **attrs)
    return result
