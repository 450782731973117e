"""A random model as lines of Python, so that a failure prints as a program."""

import linecache
import re
from dataclasses import dataclass, field

import torch
from torch._higher_order_ops.scan import scan
from torch.export import Dim

_FILE = "random_model.py"
_VARIABLE = re.compile(r"\b(?:[vwx]\d+|state)\b")
_BUFFER = re.compile(r"\b(?:w\d+|state)\b")
_TEST = re.compile(r"isnan|isinf|isfinite|nan_to_num|== inf|\b(\w+) != \1$")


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


def _eager_cond(test, then, otherwise, operands):
    return (then if test else otherwise)(*operands)


_COMMON = {
    "torch": torch,
    "F": torch.nn.functional,
    "Q": torch.ops.quantized_decomposed,
    "inf": torch.inf,
    "nan": torch.nan,
}
TRACED = _COMMON | {"cond": torch.cond, "while_loop": torch.while_loop, "scan": scan}
# PyTorch's own control flow starts a compiler, even in eager.
EAGER = _COMMON | {"cond": _eager_cond, "while_loop": _eager_while, "scan": _eager_scan}


def variables(text):
    return _VARIABLE.findall(text)


def assigned(line):
    """The variable that a line defines, or None if it writes in place."""
    found = re.match(r"(v\d+) = ", line)
    return found and found[1]


@dataclass
class Graph:
    calls: list  # The first is the example for export.
    axes: list  # For each input, a number or the name of a dynamic size for each axis.
    ranges: dict  # The least and the most of each dynamic size.
    stored: dict = field(default_factory=dict)
    lines: list = field(default_factory=list)
    outputs: list = field(default_factory=list)
    alignment: int = 16
    small_tiles: bool = False
    learned: bool = False  # Whether the float weights are parameters. The compiler is less strict behind those.

    @property
    def inputs(self):
        return [f"x{index}" for index in range(len(self.axes))]

    def dynamic_shapes(self):
        dims = {name: Dim(name, min=least, max=most) for name, (least, most) in self.ranges.items()}
        shapes = [{at: dims[axis] for at, axis in enumerate(axes) if axis in dims} for axes in self.axes]
        return shapes if any(shapes) else None

    def buffers(self):
        used = variables(" ".join([*self.lines, *self.outputs]))
        return {name: tensor for name, tensor in self.stored.items() if name in used}

    def tests_for_special_values(self):
        return any(map(_TEST.search, self.lines))

    def source(self):
        lines = [f"def forward(self, {', '.join(self.inputs)}):", *self.lines, f"return {', '.join(self.outputs)},"]
        return _BUFFER.sub(r"self.\g<0>", "\n    ".join(lines))

    def module(self, scope=TRACED):
        scope, source = dict(scope), self.source()
        linecache.cache[_FILE] = (len(source), None, source.splitlines(keepends=True), _FILE)
        exec(compile(source, _FILE, "exec"), scope)
        module = type("Random", (torch.nn.Module,), {"forward": scope["forward"]})()
        for name, tensor in self.buffers().items():
            if self.learned and name != "state" and tensor.is_floating_point():
                module.register_parameter(name, torch.nn.Parameter(tensor.clone(), requires_grad=False))
            else:
                module.register_buffer(name, tensor.clone())
        return module.eval()

    def __str__(self):
        used = variables(" ".join([*self.lines, *self.outputs]))
        shapes = [f"{name}: {axes}" for name, axes in zip(self.inputs, self.axes, strict=True) if name in used]
        shapes += [f"{name}: {list(tensor.shape)}" for name, tensor in self.buffers().items()]
        shapes += [f"{least} <= {name} <= {most}" for name, (least, most) in self.ranges.items()]
        shapes += ["with small tiles"] * self.small_tiles + ["weights as parameters"] * self.learned
        return f"# {', '.join(shapes)}\n{self.source()}"
