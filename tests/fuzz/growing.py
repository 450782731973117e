"""Growing a random model one line at a time, while running it in eager on inputs of several shapes."""

import random
from contextlib import suppress
from dataclasses import replace

import torch

from tests.fuzz import hazards, layers, quantized, steps, values
from tests.fuzz.graphs import Graph, assigned, variables
from tests.fuzz.oracle import Runs, Unsound

_MAKERS = {**steps.MAKERS, **layers.MAKERS, **hazards.MAKERS, **quantized.MAKERS}


class Choices:
    """What a step may choose from, and how it adds its lines."""

    def __init__(self, rng, graph):
        self.rng, self.graph, self._runs = rng, graph, Runs(graph)
        self.names = ["state", *graph.inputs]
        self._fill = rng.choice(values.WEIGHTS)

    def let(self, expression):
        """Adds a line, and gives the name of its result. Raises Unsound, and adds nothing, if it cannot be judged."""
        name = f"v{len(self.graph.lines)}"
        self._runs.define(line := f"{name} = {expression}")
        self.graph.lines.append(line)
        self.names.append(name)
        return name

    def write(self, statement):
        """As `let`, for a line that changes a tensor. Earlier lines see a change of the state on the next call."""
        self._runs = Runs(replace(self.graph, lines=[*self.graph.lines, statement]))
        self.graph.lines.append(statement)

    def weight(self, *shape, fill=None):
        name = f"w{len(self.graph.stored)}"
        self.graph.stored[name] = (fill or self._fill)(shape)
        self._runs.store(name, self.graph.stored[name])
        return name

    def resembles_a_trained_model(self):
        """Its weights are arbitrary numbers, and no infinity or NaN passes through them."""
        tensors = (scope[name] for scope in self._runs.scopes for name in self.names)
        return self._fill is values.small_normal and all(x.isfinite().all() for x in tensors)

    def pick(self, *options):
        return self.rng.choice(options)

    def chance(self, probability):
        return self.rng.random() < probability

    def shuffled(self, items):
        return self.rng.sample(list(items), len(items))

    def _example(self, name):
        return self._runs.scopes[0][name]

    def shape(self, name):
        """With None for each size that varies from call to call."""
        sizes = zip(*(scope[name].shape for scope in self._runs.scopes), strict=True)
        return [same[0] if len(set(same)) == 1 else None for same in sizes]

    def size(self, name, axis):
        if (size := self.shape(name)[axis]) is None:
            raise Unsound
        return size

    def rank(self, name):
        return self._example(name).ndim

    def axis(self, name):
        if not self.rank(name):
            raise Unsound
        return self.rng.randrange(self.rank(name))

    def _floats(self):
        return [name for name in self.names if self._example(name).dtype is torch.float32]

    def tensor(self, writable=False):
        names = [name for name in self._floats() if self.rank(name)]
        if writable:
            names = [name for name in names if 0 not in self._example(name).stride()]
        if self.chance(0.8):  # The state starts as a constant, and is of interest mostly for writing to.
            names = [name for name in names if writable or name != "state"]
        return self.pick(*names[-2:] if self.chance(0.6) else names)

    def _matching(self, name, fits):
        scopes = self._runs.scopes
        return [other for other in self._floats() if all(fits(s[name].shape, s[other].shape) for s in scopes)]

    def like(self, name):
        return self.pick(*self._matching(name, lambda a, b: a == b))

    def broadcasting_with(self, name):
        if self.chance(0.25):
            return self.weight(*(size if size is not None and self.chance(0.7) else 1 for size in self.shape(name)))
        return self.pick(
            *self._matching(name, lambda a, b: all(y in (1, x) for x, y in zip(a[::-1], b[::-1], strict=False)))
        )


def _without_lines(rng):
    axes = [rng.choice((1, 2, 3, 4, 4, 6, 7)) for _ in range(rng.choice((1, 2, 2, 3, 3, 3, 4, 4)))]
    longest = rng.choice((9, 9, 47))
    least = rng.choice((0, 1, 1, 2, 3))
    sizes = {"n": (5, least, longest, 4 if longest == 9 else 41), "m": (6, 7, max(least, 1), 3)}
    # Export takes several times as long with dynamic sizes.
    dynamic = rng.choice(("", "", "", "", "", "n", "n", "nm"))
    for axis in dynamic or [rng.choice((5, 5, 5, 7, 8, 8, 12, 12, 41, 41, 41, 41, 1, 1, 0))]:
        axes[rng.randrange(len(axes))] = axis
    while torch.Size(max(sizes.get(axis, [axis])) for axis in axes).numel() > 1000:
        axes[axes.index(max(axis for axis in axes if axis not in sizes))] //= 2
    second = axes if rng.random() < 0.5 else [rng.choice((a, a, 1)) for a in axes][rng.randrange(len(axes)) :]
    specs = [axes, second][: rng.choice((1, 2))]
    fills = [rng.choice(values.INPUTS) for _ in specs]
    calls = [
        tuple(fill([sizes[a][at] if a in sizes else a for a in spec]) for fill, spec in zip(fills, specs, strict=True))
        for at in range(4 if dynamic else 2)
    ]
    ranges = {name: (min(sizes[name]), max(sizes[name])) for name in sizes if name in axes}
    state = rng.choice(values.WEIGHTS)([1 if axis in sizes else axis for axis in axes])
    return Graph(calls, specs, ranges, {"state": state}, alignment=rng.choice((4, 16)), small_tiles=rng.random() < 0.4)


def generate(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    graph = _without_lines(rng)
    choices, length = Choices(rng, graph), rng.randint(2, 6 if graph.ranges else 9)
    for maker in rng.choices(list(_MAKERS), list(_MAKERS.values()), k=5 * length):
        if len(graph.lines) < length:
            with suppress(Unsound):
                maker(choices)
    mentions = variables(" ".join(graph.lines))
    graph.outputs = [name for name in filter(None, map(assigned, graph.lines)) if mentions.count(name) == 1]
    if not graph.outputs or choices.chance(0.4) or not all(map(assigned, graph.lines)):
        graph.outputs += rng.sample(choices.names, rng.randint(1, 2))
    graph.learned = choices.resembles_a_trained_model() and choices.chance(0.7)
    graph.stored = graph.buffers() | {"state": graph.stored["state"]}
    return graph
