"""The steps that random graphs are made of, as lines of Python, so that a failure prints as a program to rerun.

Each maker takes a `Choices` and gives an expression, or a statement if it starts with "!". A step need not be valid:
the generator keeps only those that eager accepts at every shape.
"""

MAKERS = []


def step(weight):
    def register(maker):
        MAKERS.extend([maker] * weight)
        return maker

    return register


@step(5)
def unary(c):
    forms = ("{}.tanh()", "{}.sigmoid()", "{}.relu()", "-{}", "{}.abs()", "F.gelu({})", "F.silu({})", "{}.sin()",
             "F.gelu({}, approximate='tanh')", "{}.clamp(-0.5, 0.8)", "F.hardswish({})", "F.leaky_relu({}, 0.2)",
             "F.elu({})", "({} * 0.5)", "({} + 1.5)", "(2 - {})", "({} / 3)", "{}.square()", "({}.abs() + 1).sqrt()",
             "({}.abs() + 1).log()", "{}.tanh().exp()", "{}.clone()", "({} * 1)", "{}.double().cos().float()",
             "torch.zeros_like({})", "torch.full_like({}, 0.25)")  # fmt: skip
    return c.pick(forms).format(c.tensor())


@step(7)
def binary(c):
    forms = ("{} + {}", "{} - {}", "{} * {}", "{} / ({}.abs() + 1)", "torch.maximum({}, {})", "{}.add({}, alpha=2)",
             "torch.where({0} > 0.37, {0}, {1})", "{}.masked_fill({} < -0.37, 2.0)")  # fmt: skip
    x = c.tensor()
    return c.pick(forms).format(*c.shuffled([x, c.broadcasting_with(x)]))


def _view(c, x):
    axis, other = c.axis(x), c.axis(x)
    window = c.pick(("1:", ":-1", "::2", ":1", "-1:", "1::2", ":2", "0", "-1", "1:-1"))
    return c.pick((
        f"{x}.transpose({axis}, {other})",
        f"{x}.permute({c.shuffled(range(c.rank(x)))})",
        f"{x}[{':, ' * axis}{window}]",
        f"{x}[{':, ' * axis}{window}]",
        f"{x}.unsqueeze({axis})",
        f"{x}.flatten({min(axis, other)}, {max(axis, other)})",
        f"{x}.unflatten({axis}, (2, {x}.shape[{axis}] // 2))",
        f"{x}.reshape({x}.shape[::-1])",
        f"{x}.contiguous()",
        f"{x}.chunk(2, {axis})[{c.pick((0, 1))}]",
        f"{x}.narrow({axis}, {x}.shape[{axis}] // 2, {x}.shape[{axis}] - {x}.shape[{axis}] // 2)",
        f"{x}.diagonal(0, {axis}, {other})",
    ))  # fmt: skip


@step(10)
def view(c):
    return _view(c, c.tensor())


@step(5)
def mutation(c):
    x = c.tensor(writable=True)
    target = c.pick((x, _view(c, x)))
    y = c.broadcasting_with(x)
    forms = (".mul_(0.5)", ".relu_()", ".add_(1)", ".zero_()", ".fill_(0.75)", f".add_({y}.clone())", ".tanh_()",
             f".copy_({y}.clone())", f".masked_fill_({y} > 0.37, -1)", ".clamp_(-1, 1)",
             f".index_copy_({c.axis(x)}, torch.tensor([0]), {x}.sum({c.axis(x)}, keepdim=True))",
             f"[{x} > 0.37] += 1")  # fmt: skip
    return f"!{target}{c.pick(forms)}"


@step(4)
def movement(c):
    x = c.tensor()
    axis = c.axis(x)
    return c.pick((
        f"torch.cat([{x}, {c.like(x)}], {axis})",
        f"torch.cat([{x}.tanh(), {x} * 2, {c.like(x)}.relu()], {c.pick((0, axis))})",
        f"torch.cat([{x}] * 7, {axis})",
        f"torch.stack([{x}, {c.like(x)}], {axis})",
        f"F.pad({x}, {[c.pick((0, 0, 1, 2, -1)) for _ in range(c.pick((2, 4)))]}, value={c.pick((0, 0.5))})",
        f"{x}.unsqueeze({axis}).expand(*{x}.shape[:{axis}], 2, *{x}.shape[{axis}:])",
        f"{x}.sum({axis}, keepdim=True).expand_as({x})",
        f"{x}.flip({axis})",
        f"{x}.repeat({[c.pick((1, 2)) for _ in range(c.rank(x))]})",
        f"{x}.index_select({axis}, torch.arange({x}.shape[{axis}]) // 2)",
        f"{x}[{':, ' * axis}torch.tensor([0, -1])]",
    ))  # fmt: skip


@step(4)
def reduction(c):
    x = c.tensor()
    axes = sorted({c.axis(x), c.axis(x)})
    return c.pick((
        f"{x}.{c.pick(('sum', 'mean', 'amax', 'amin'))}({axes}, keepdim={c.pick((True, False))})",
        f"{x}.{c.pick(('sum', 'mean'))}(-1, keepdim=True)",
        f"{x}.softmax({axes[0]})",
        f"{x}.cumsum({axes[0]})",
        f"({x} > 0.37).any({axes[0]}).float()",
        f"{x} * {x}.shape[{axes[0]}] / 4 + torch.arange({x}.shape[-1]) / 8",
    ))  # fmt: skip


@step(5)
def layer(c):
    x = c.tensor()
    shape, width = c.shape(x), c.pick((1, 2, 4, 6))
    channels, spatial = shape[1 % len(shape)], min(2, max(1, len(shape) - 2))
    kernel, options = [c.pick((1, 2, 3))] * spatial, f"stride={c.pick((1, 1, 2))}, padding={c.pick((0, 1))}"
    bias = c.pick((c.weight(width), None))
    return c.pick((
        f"F.linear({x}, {c.weight(width, shape[-1])}, {bias})",
        f"F.linear({x}, {c.weight(width, shape[-1])}, {bias}) * {c.weight(width)} + {c.weight(width)}",
        f"{x} @ {c.weight(shape[-1], width)}",
        f"{x} @ {c.like(x)}.mT",
        f"{x}.mT @ {c.like(x)}",
        f"F.layer_norm({x}, [{shape[-1]}], {c.weight(shape[-1])}, {c.weight(shape[-1])}, eps=0.1)",
        f"F.conv{spatial}d({x}, {c.weight(width, channels, *kernel)}, {bias}, {options})",
        f"F.conv{spatial}d({x}, {c.weight(channels, 1, *kernel)}, groups={channels}, {options})",
        f"F.conv_transpose{spatial}d({x}, {c.weight(channels, width, *kernel)}, {bias}, {options})",
        f"F.{c.pick(('max', 'avg'))}_pool2d({x}, 3, {options})",
        f"F.batch_norm({x}, {c.weight(channels)}, {c.weight(channels)}.abs() + 1, {c.weight(channels)})",
    ))  # fmt: skip


@step(2)
def attention(c):
    q = c.tensor()
    k, v = c.like(q), c.like(q)
    mask = f"({q} @ {k}.mT > 0.37)"
    return c.pick((
        f"F.scaled_dot_product_attention({q}, {k}, {v}, is_causal={c.pick((True, False))})",
        f"F.scaled_dot_product_attention({q}, {k}, {v}, {mask})",
        f"F.scaled_dot_product_attention({q}, {k}, {v}, torch.where({mask}, 0.5, -torch.inf))",
        f"({q} @ {k}.mT / 2).softmax(-1) @ {v}",
        f"({q} @ {k}.mT).masked_fill({mask}, -1e9).softmax(-1) @ {v}",
    ))  # fmt: skip


@step(1)
def data_dependent(c):
    x = c.tensor()
    return c.pick((f"{x}[{x} > 0.37]", f"{x}[{x}.flatten(1).sum(1) > 0.37]", f"{x} * ({x} > 0.37).sum().item() / 8"))


@step(1)
def control_flow(c):
    x = c.tensor()
    y, z = c.like(x), c.like(x)

    def body(a, b):
        forms = ("{0}.tanh()", "{0} + {1}", "({1} * 0.5).relu()", "{1}.clone()", "{0} * {1}.sigmoid()", "{0} - {2}")
        return f"({c.pick(forms).format(a, b, z)}).contiguous()"

    predicate = c.pick((f"{c.tensor()}.sum() > 0.37", f"{x}.shape[{c.axis(x)}] > 3"))
    pair = f"{x}.clone(memory_format=torch.contiguous_format), {y}.clone(memory_format=torch.contiguous_format)"
    nested = f"torch.cond(i > 0, lambda a, b: {body('a', 'b')}, lambda a, b: {body('b', 'a')}, (a, b))"
    count = c.pick(("2", "0", f"({c.tensor()} > 0.37).sum() % 3"))
    carried = f"(i + 1, {c.pick((body('a', 'b'), nested))}, {body('b', 'a')})"
    loop = f"torch.while_loop(lambda i, a, b: i < {count}, lambda i, a, b: {carried}, (torch.tensor(0), {pair}))"
    return c.pick((
        f"torch.cond({predicate}, lambda a, b: {body('a', 'b')}, lambda a, b: {body('b', 'a')}, ({pair}))",
        f"{loop}[{c.pick((1, 2))}]",
        f"scan(lambda s, r: ((s + r).tanh().contiguous(), s * r), torch.zeros({x}.shape[1:]), {x})[{c.pick((0, 1))}]",
    ))  # fmt: skip
