"""The source of a random model. Its numbers are small and whole, so that no test hangs on how one was rounded."""

import random

_TENSORS = ("a", "b", "c")
_INTEGERS = ("k", "m")
_HEAD = """import torch

TALLY = 0
NOTES = {{}}


def helper(v, n, out):
{helper}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))
        self.layers = torch.nn.ModuleList([torch.nn.ReLU(), torch.nn.Identity(), torch.nn.Hardtanh(-2, 2)])
        self.steps, self.last = 0, None

    def forward(self, x):
        global TALLY
        a, b, c = x[0].clone(), x[-1] + 1, x.amax(0)
        k, m, flag, maybe = 0, 1, False, None
        rows, items, numbers, table = x, [a * 0], [1], {{"n": 0}}
{body}
        return {result}
"""
_HELPERS = (
    "    if v.sum() > n:\n        return v - 1\n    return -v",
    "    for i in range(n % 3):\n        if v[i] < 0:\n            break\n        v = v.roll(1)\n    return v + 0",
    "    if v[0] > 0:\n        out.append(v * 2)\n    return v.flip(0)",
    "    while v.abs().max() > 2:\n        v = (v / 2).trunc()\n    return v * 1",
)
_RESULT = "{0} + 0, {1} + 0, torch.tensor([k, m]), rows * 1, torch.stack(items), torch.tensor(numbers), table['n'] * c"


class _Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.budget = self.random.randint(2, 8)
        self.names = 0

    def pick(self, *options):
        choice = self.random.choice(options)
        return choice() if callable(choice) else choice

    def name(self, stem):
        self.names += 1
        return f"{stem}{self.names}"

    def small(self):
        return self.random.randint(-2, 4)

    def integer(self, scope):
        return self.pick(
            *_INTEGERS,
            *scope["integers"],
            lambda: str(self.small()),
            "x.shape[0]",
            "len(rows)",
            "len(items)",
            "numbers[-1]",
            lambda: f"int({self.pick(*_TENSORS)}[{self.random.randint(0, 2)}])",
        )

    def tensor(self, scope, depth=0):
        if depth > 1 or self.random.random() < 0.4:
            return self.pick(*_TENSORS, *scope["tensors"])

        def inner():
            return self.tensor(scope, depth + 1)

        return self.pick(
            lambda: f"({inner()} + {inner()}).clamp(-9, 9)",
            lambda: f"({inner()} - {self.integer(scope)}).clamp(-9, 9)",
            lambda: f"{inner()}.roll(1)",
            lambda: f"x[({self.integer(scope)}) % len(x)].clone()",
            lambda: f"({inner()} if {self.test(scope, 1)} else {inner()})",
            lambda: f"helper({inner()}, {self.integer(scope)}, items)",
            lambda: f"self.layers[({self.integer(scope)}) % 3]({inner()})",
            lambda: f"({inner()} * 1 if maybe is None else maybe + 1)",
            "rows.amin(0)",
            "(items[-1] * 1)",
            "self.total.clamp(-9, 9)",
        )

    def test(self, scope, depth=0):
        if depth < 2 and self.random.random() < 0.25:
            left, right = self.test(scope, depth + 1), self.test(scope, depth + 1)
            return self.pick(f"({left} and {right})", f"({left} or {right})", f"(not {left})")
        order = self.pick("<", ">", "<=", "==", "!=")
        return self.pick(
            lambda: f"{self.tensor(scope, 2)}.sum() {order} {self.small()}",
            lambda: f"{self.tensor(scope, 2)}[0].item() {order} {self.small()}",
            lambda: f"{self.integer(scope)} {order} {self.integer(scope)}",
            lambda: f"({self.integer(scope)}) % 2 == 0",
            lambda: f"({self.tensor(scope, 2)} > 0).any()",
            lambda: f"x.shape[0] {order} {self.random.randint(1, 5)}",
            "flag",
            "maybe is None",
        )

    def effect(self, scope):
        return self.pick(
            lambda: f"self.total += {self.tensor(scope)}",
            lambda: f"self.steps = (self.steps + {self.integer(scope)}) % 5",
            "m = self.steps",
            lambda: f"self.last = {self.tensor(scope)} + 0",
            "b = b + 0 if self.last is None else self.last - 1",
            lambda: f"table['n'] = {self.integer(scope)}",
            lambda: self.pick("TALLY += 1", "NOTES['seen'] = True", "x[0] = a", "x[0] = b"),
        )

    def simple(self, scope):
        target, counter = self.pick(*_TENSORS), self.pick(*_INTEGERS)
        return self.pick(
            lambda: f"{target} = {self.tensor(scope)}",
            lambda: f"{target} = {self.tensor(scope)} * 1",
            lambda: f"{target}[({self.integer(scope)}) % 3] = {self.integer(scope)}",
            f"{target}.neg_()",
            lambda: f"{counter} = ({self.integer(scope)} + {self.integer(scope)}) % 7",
            f"{counter} += 1",
            lambda: f"flag = bool({self.test(scope)})",
            lambda: f"maybe = {self.pick('None', lambda: self.tensor(scope) + ' + 0')}",
            lambda: f"items.append({self.tensor(scope)} + 0)",
            lambda: f"numbers.append({self.integer(scope)})",
            lambda: f"rows = torch.cat([rows, {self.tensor(scope)}[None]])",
            lambda: self.pick("rows = rows[-3:]", "rows = torch.cat([rows[:1], rows[1:][rows[1:, 0] > 0]])"),
            lambda: self.effect(scope),
        )

    def exit(self, scope):
        returns = "return " + _RESULT.format(self.tensor(scope), self.pick(*_TENSORS))
        in_loop = ("break", "break", "continue") if scope["in_loop"] else ()
        return self.pick(*[returns, *in_loop] * 5, "raise ValueError('no')")

    def branch(self, scope, depth):
        lines = [f"if {self.test(scope)}:", *self.block(scope, depth, may_exit=True)]
        if self.random.random() < 0.2:
            lines += [f"elif {self.test(scope)}:", *self.block(scope, depth, may_exit=True)]
        return lines + (["else:", *self.block(scope, depth)] if self.random.random() < 0.4 else [])

    def loop(self, scope, depth):
        index, row = self.name("i"), self.name("r")
        heads = [
            ([f"for {index} in range(x.shape[0]):"], [index], []),
            ([f"for {index} in range(({self.integer(scope)}) % 4):"], [index], []),
            ([f"for {index} in range({self.random.randint(1, 5)}):"], [index], []),
            ([f"for {index}, {row} in enumerate(x * 1):"], [index], [row]),
            ([f"for {index} in x[:, 0].long().tolist():"], [index], []),
            ([f"{index} = 0", f"while {index} < 3 and {self.test(scope)}:", f"    {index} += 1"], [index], []),
            (
                [f"{index} = len(x)", "while True:", f"    {index} -= 2", f"    if {index} < 0:", "        break"],
                [],
                [],
            ),
        ]
        head, integers, tensors = self.random.choice(heads)
        inner = {"integers": scope["integers"] + integers, "tensors": scope["tensors"] + tensors, "in_loop": True}
        otherwise = ["else:", *self.block(scope, depth)] if self.random.random() < 0.1 else []
        return [*head, *self.block(inner, depth), *otherwise]

    def block(self, scope, depth, may_exit=False):
        lines = []
        for _ in range(self.random.randint(1, 2) if depth else 3):
            self.budget -= 1
            draw = self.random.random() if depth < 3 and self.budget > 0 else 1
            if draw < 0.4:
                lines += self.branch(scope, depth + 1)
            else:
                lines += self.loop(scope, depth + 1) if draw < 0.7 else [self.simple(scope)]
        lines += [self.exit(scope)] if may_exit and self.random.random() < 0.4 else []
        return [f"    {line}" for line in lines]


def source(seed):
    writer = _Writer(seed)
    body = "\n".join(f"    {line}" for line in writer.block({"integers": [], "tensors": [], "in_loop": False}, 0))
    return _HEAD.format(helper=writer.pick(*_HELPERS), body=body, result=_RESULT.format("a", "b"))
