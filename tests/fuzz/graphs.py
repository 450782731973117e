"""Growing a random model one step at a time, while running it in eager on inputs of several shapes."""

import random
from dataclasses import dataclass, field

import torch
from torch._higher_order_ops.scan import scan
from torch.export import Dim

from tests.fuzz.steps import MAKERS

_LARGEST = 4000
_MOST_AXES = 5


def _eager_scan(step, state, rows):
    outputs = []
    for row in rows:
        state, output = step(state, row)
        outputs.append(output)
    return state, torch.stack(outputs)


def _eager_while(test, body, values):
    while test(*values):
        values = body(*values)
    return [value.clone() for value in values]


class _EagerTorch:
    """`torch`, with control flow that does not start a compiler."""

    cond = staticmethod(lambda test, then, otherwise, operands: (then if test else otherwise)(*operands))
    while_loop = staticmethod(_eager_while)

    def __getattr__(self, name):
        return getattr(torch, name)


_TRACED = {"torch": torch, "F": torch.nn.functional, "scan": scan}
_EAGER = _TRACED | {"torch": _EagerTorch(), "scan": _eager_scan}


@dataclass
class Graph:
    calls: list
    dims: list
    stored: dict = field(default_factory=dict)
    lines: list = field(default_factory=list)
    outputs: list = field(default_factory=list)

    def source(self):
        inputs = ", ".join(f"x{index}" for index in range(len(self.dims)))
        used = [name for name in self.stored if any(name in line for line in [*self.lines, *self.outputs])]
        body = [*(f"{name} = self.{name}" for name in used), *self.lines, f"return {', '.join(self.outputs)},"]
        return "\n    ".join([f"def forward(self, {inputs}):", *body])

    def module(self, traced):
        scope = dict(_TRACED if traced else _EAGER)
        exec(self.source(), scope)
        module = type("Random", (torch.nn.Module,), {"forward": scope["forward"]})()
        for name, tensor in self.stored.items():
            module.register_buffer(name, tensor.clone())
        return module.eval()


class Choices:
    """What a step may choose from. `scopes` holds the variables of one eager run for each call."""

    def __init__(self, rng, graph):
        self.rng, self.graph = rng, graph
        self.names = ["state_", *(f"x{index}" for index in range(len(graph.dims)))]
        self.proposed = {}
        self.scopes = self.replay(graph.lines, torch.float32)

    def replay(self, lines, dtype):
        scopes, state = [], self.graph.stored["state_"].to(dtype, copy=True)
        for call in self.graph.calls:
            tensors = self.graph.stored | self.proposed | {f"x{index}": x for index, x in enumerate(call)}
            scopes.append(_EAGER | {name: x.to(dtype, copy=True) for name, x in tensors.items()} | {"state_": state})
            exec("\n".join(lines), scopes[-1])
            state = state.clone()
        return scopes

    def pick(self, options):
        return self.rng.choice(options)

    def shuffled(self, items):
        return self.rng.sample(list(items), len(items))

    def shape(self, name):
        return self.scopes[0][name].shape

    def rank(self, name):
        return len(self.shape(name))

    def axis(self, name):
        return self.rng.randrange(self.rank(name))

    def tensor(self, writable=False):
        names = [
            name for name in self.names if self.rank(name) and not (writable and 0 in self.scopes[0][name].stride())
        ]
        return self.pick(names[-2:] if self.rng.random() < 0.6 else names)

    def _matching(self, name, fits):
        return [other for other in self.names if all(fits(s[name].shape, s[other].shape) for s in self.scopes)]

    def like(self, name):
        return self.pick(self._matching(name, lambda a, b: a == b))

    def broadcasting_with(self, name):
        if self.rng.random() < 0.25:
            sizes = zip(*(scope[name].shape for scope in self.scopes), strict=True)
            return self.weight(*(same[0] if len(set(same)) == 1 and self.rng.random() < 0.7 else 1 for same in sizes))
        return self.pick(
            self._matching(name, lambda a, b: all(y in (1, x) for x, y in zip(a[::-1], b[::-1], strict=False)))
        )

    def weight(self, *shape):
        name = f"w{len(self.graph.lines)}_{len(self.proposed)}_"
        self.proposed[name] = torch.randn(shape) * 0.6
        return name


def _is_sound(scopes, precise, names):
    """Small, finite, and not so ill-conditioned that two correct programs could disagree."""
    for scope, reference in zip(scopes, precise, strict=True):
        for name in names:
            x, exact = scope[name], reference[name]
            if x.ndim > _MOST_AXES or x.numel() > _LARGEST or x.shape != exact.shape or not (x.abs() < 100).all():
                return False
            if not torch.allclose(x.double(), exact.double(), rtol=0, atol=1e-5):
                return False
    return True


def _grow(choices):
    graph, choices.proposed = choices.graph, {}
    text, name = choices.pick(MAKERS)(choices), f"v{len(graph.lines)}"
    names = choices.names if text[0] == "!" else [*choices.names, name]
    lines = [*graph.lines, text[1:] if text[0] == "!" else f"{name} = {text}"]
    try:
        scopes = choices.replay(lines, torch.float32)
        torch.set_default_dtype(torch.float64)
        precise = choices.replay([line.replace(".float()", ".double()") for line in lines], torch.float64)
    except (RuntimeError, IndexError, ValueError):
        return
    finally:
        torch.set_default_dtype(torch.float32)
    if _is_sound(scopes, precise, names):
        graph.lines, choices.names, choices.scopes = lines, names, scopes
        graph.stored |= {name: x for name, x in choices.proposed.items() if name in text}


def generate(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    least = rng.choice((0, 1, 1, 2, 3, 3))
    sizes = {"n": (5, least, 9, 4), "m": (6, 8, max(least, 1), 3)}
    dims = {"n": Dim("n", min=least, max=9), "m": Dim("m", min=max(least, 1), max=8)}
    axes = [rng.choice((1, 2, 3, 4, 4, 6)) for _ in range(rng.choice((1, 2, 2, 3, 3, 4)))]
    for name in rng.choice(("", "n", "n", "nm")):
        axes[rng.randrange(len(axes))] = name
    specs = [axes, [rng.choice((axis, axis, 1)) for axis in axes][rng.randrange(len(axes)) :]][: rng.choice((1, 2))]
    calls = [tuple(torch.randn([sizes[a][i] if a in sizes else a for a in spec]) for spec in specs) for i in range(4)]
    graph = Graph(calls, [{at: dims[a] for at, a in enumerate(spec) if a in dims} for spec in specs])
    graph.stored["state_"] = torch.randn([1 if axis in sizes else axis for axis in axes])
    choices, length = Choices(rng, graph), rng.randint(3, 14)
    for _ in range(4 * length):
        if len(graph.lines) < length:
            _grow(choices)
    unused = [name for name in choices.names[1:] if sum(name in line for line in graph.lines) < 2]
    graph.outputs = [*unused[-3:], *rng.sample(choices.names, rng.randint(1, 2))]
    return graph
