"""LSTM, GRU and plain RNN layers as loops, with the projection of the inputs done for all steps at once."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from ptec import shapes
from ptec.errors import UnsupportedError
from ptec.frontend.importer.calls import Importer
from ptec.frontend.importer.registry import rule
from ptec.frontend.rules.helpers.axes import flat
from ptec.frontend.rules.indexing import nonzero
from ptec.frontend.rules.scans import running_sum
from ptec.ir import Value
from ptec.shapes import Dim


class _Weights(NamedTuple):
    input: Value
    hidden: Value
    input_bias: Value | None = None
    hidden_bias: Value | None = None
    projection: Value | None = None


# From the step's projected input, the projected hidden state, and the states, to the next states.
_Cell = Callable[[Importer, Value, Value, Sequence[Value]], list[Value]]


def _lstm_cell(b: Importer, from_input: Value, from_hidden: Value, states: Sequence[Value]) -> list[Value]:
    gates = b.split(b.add(from_input, from_hidden), -1, 4)
    admit, keep, candidate, emit = map(b.elementwise, ("sigmoid", "sigmoid", "tanh", "sigmoid"), gates)
    cell = b.add(b.mul(keep, states[1]), b.mul(admit, candidate))
    return [b.mul(emit, b.elementwise("tanh", cell)), cell]


def _gru_cell(b: Importer, from_input: Value, from_hidden: Value, states: Sequence[Value]) -> list[Value]:
    width = states[0].shape[-1]
    gates = b.add(*(b.slice(x, -1, 0, 2 * width) for x in (from_input, from_hidden)))
    reset, keep = b.split(b.elementwise("sigmoid", gates), -1, 2)
    new_input, new_hidden = (b.slice(x, -1, 2 * width, width) for x in (from_input, from_hidden))
    candidate = b.elementwise("tanh", b.add(new_input, b.mul(reset, new_hidden)))
    return [b.add(candidate, b.mul(keep, b.sub(states[0], candidate)))]


_CELLS: dict[str, _Cell] = {
    "lstm": _lstm_cell,
    "gru": _gru_cell,
    "rnn_tanh": lambda b, from_input, from_hidden, _: [b.elementwise("tanh", b.add(from_input, from_hidden))],
    "rnn_relu": lambda b, from_input, from_hidden, _: [b.clamp(b.add(from_input, from_hidden), 0, None)],
}


def _sweep(
    b: Importer, cell: _Cell, x: Value, states: list[Value], weights: _Weights, back: bool, alive: Value | None
) -> Sequence[Value]:
    """One direction of one layer, over [steps, batch, width]. Gives all hidden states, then the last states.

    A sequence keeps its states through the steps at which it is not `alive`.
    """
    steps = x.shape[0]
    projected = b.linear(x, weights.input, weights.input_bias)

    def step(count: Dim, outputs: Value, *states: Value) -> list[Value]:
        at = steps - 1 - count if back else count
        from_hidden = b.linear(states[0], weights.hidden, weights.hidden_bias)
        hidden, *others = cell(b, b.slice(projected, 0, at, 1), from_hidden, states)
        hidden = b.linear(hidden, weights.projection) if weights.projection else hidden
        if alive:
            moves = b.slice(alive, 0, at, 1)
            hidden, *others = (b.where(moves, new, old) for new, old in zip((hidden, *others), states, strict=True))
        return [b.write_slice(outputs, hidden, 0, at), hidden, *others]

    return b.loop(steps, [b.empty((steps, *states[0].shape[1:]), x.dtype), *states], step)


def _listed(state: Value | Sequence[Value]) -> Sequence[Value]:
    return [state] if isinstance(state, Value) else state


def _grouped(parameters: list[Any], count: int, has_biases: bool) -> list[_Weights]:
    size = len(parameters) // count
    groups = [parameters[at : at + size] for at in range(0, len(parameters), size)]
    return [_Weights(*(group if has_biases else [*group[:2], None, None, *group[2:]])) for group in groups]


def _layers(
    cell: _Cell, b: Importer, x: Value, state: Any, parameters: list[Value], *options: Any, alive: Value | None = None
) -> list[Value]:
    has_biases, layer_count, dropout, training, bidirectional, batch_first = options
    x = b.transpose(x, 0, 1) if batch_first else x
    first = [b.conform(s, (s.shape[0], x.shape[1], s.shape[2])) for s in _listed(state)]
    directions = 2 if bidirectional else 1
    weights = _grouped(parameters, layer_count * directions, has_biases)
    last = []
    for layer in range(layer_count):
        x = b.aten("dropout", x, dropout, True) if layer and training and dropout else x
        sweeps = []
        for index in range(layer * directions, (layer + 1) * directions):
            states = [b.slice(s, 0, index, 1) for s in first]
            sweeps.append(_sweep(b, cell, x, states, weights[index], bool(index % directions), alive))
        x = b.concat([sweep[0] for sweep in sweeps], -1)
        last += [sweep[1:] for sweep in sweeps]
    return [b.transpose(x, 0, 1) if batch_first else x, *(b.concat(states, 0) for states in zip(*last, strict=True))]


def _packed_layers(cell: _Cell, b: Importer, data: Value, batch_sizes: Value, state: Any, *rest: Any) -> list[Value]:
    """The sequences are laid side by side again, so that every step has the same shape."""
    batch = _listed(state)[0].shape[1]
    first = b.item(b.slice(batch_sizes, 0, 0, 1))
    b.guard(shapes.equal(first, batch), "the initial state must have a row for each packed sequence")
    sizes, columns = b.unsqueeze(batch_sizes, 1), b.arange(batch)
    alive = b.elementwise("lt", columns, sizes)
    rows = b.where(alive, b.add(b.sub(running_sum(b, sizes, 0), sizes), columns), 0)
    output, *last = _layers(cell, b, b.take(data, 0, rows), state, *rest, False, alive=b.unsqueeze(alive, -1))
    places = b.reshape(nonzero(b, flat(b, alive)), data.shape[:1])
    return [b.take(b.reshape(output, (alive.numel, output.shape[-1])), 0, places), *last]


def _one_step(cell: _Cell, b: Importer, x: Value, state: Any, *parameters: Any) -> Any:
    states, weights = _listed(state), _Weights(*parameters)
    from_hidden = b.linear(states[0], weights.hidden, weights.hidden_bias)
    results = cell(b, b.linear(x, weights.input, weights.input_bias), from_hidden, states)
    return results[0] if isinstance(state, Value) else results


for _name, _cell in _CELLS.items():
    rule(f"{_name}.input")(partial(_layers, _cell))
    rule(f"{_name}.data")(partial(_packed_layers, _cell))
    rule(f"{_name}_cell")(partial(_one_step, _cell))


@rule("_pack_padded_sequence", "_pad_packed_sequence")
def packed(b: Importer, *_: Any) -> None:
    raise UnsupportedError("torch.export gives packed sequences wrong shapes; export the model with ptec.export")
