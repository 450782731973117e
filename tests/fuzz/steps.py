"""The ordinary steps that random graphs are made of.

Each maker takes a `Choices` and adds lines through it. A line need not be valid: only those are kept that eager accepts
at every shape, and that the oracle finds sound.
"""


class Makers(dict):
    """Each maker with its weight, which says how often it is tried."""

    def step(self, weight):
        def register(maker):
            self[maker] = weight
            return maker

        return register


MAKERS = Makers()
step = MAKERS.step


@step(4)
def unary(c):
    forms = ("{}.tanh()", "{}.sigmoid()", "{}.relu()", "-{}", "{}.abs()", "F.gelu({})", "F.silu({})", "{}.sin()",
             "F.gelu({}, approximate='tanh')", "{}.clamp(-0.5, 0.8)", "F.hardswish({})", "F.leaky_relu({}, 0.2)",
             "F.elu({})", "{} * 0.5", "{} + 1.5", "2 - {}", "{} / 3", "{}.square()", "({}.abs() + 1).sqrt()",
             "({}.abs() + 1).log()", "{}.tanh().exp()", "{}.clone()", "{} * 1", "{}.double().cos().float()",
             "torch.zeros_like({})", "torch.full_like({}, 0.25)", "{}.double().float()", "{}.half().float()",
             "({}.abs() + 1).rsqrt()", "({}.abs() + 1).reciprocal()", "F.softplus({})",
             "F.hardsigmoid({})")  # fmt: skip
    c.let(c.pick(*forms).format(c.tensor()))


@step(6)
def binary(c):
    forms = ("{} + {}", "{} - {}", "{} * {}", "{} / ({}.abs() + 1)", "torch.maximum({}, {})", "{}.add({}, alpha=2)",
             "torch.where({0} > 0.37, {0}, {1})", "{}.masked_fill({} < -0.37, 2.0)",
             "torch.minimum({}, {})")  # fmt: skip
    x = c.tensor()
    c.let(c.pick(*forms).format(*c.shuffled([x, c.broadcasting_with(x)])))


def _view(c, x):
    axis, other = c.axis(x), c.axis(x)
    # Export cannot count the chunks of a dynamic size.
    chunk = f"{x}.chunk(2, {axis})[{c.pick(0, 1)}]" if c.shape(x)[axis] else f"{x}[...]"
    window = c.pick("1:", ":-1", "::2", ":1", "-1:", "1::2", ":2", "0", "-1", "1:-1")
    return c.pick(
        f"{x}.transpose({axis}, {other})",
        f"{x}.permute({c.shuffled(range(c.rank(x)))})",
        f"{x}.permute({c.shuffled(range(c.rank(x)))})",
        f"{x}[{':, ' * axis}{window}]",
        f"{x}[{':, ' * axis}{window}]",
        f"{x}.unsqueeze({axis})",
        f"{x}.flatten({min(axis, other)}, {max(axis, other)})",
        f"{x}.unflatten({axis}, (2, {x}.shape[{axis}] // 2))",
        f"{x}.reshape({x}.shape[::-1])",
        f"{x}.contiguous()",
        chunk,
        f"{x}.narrow({axis}, {x}.shape[{axis}] // 2, {x}.shape[{axis}] - {x}.shape[{axis}] // 2)",
        f"{x}.diagonal(0, {axis}, {other})",
    )


@step(8)
def view(c):
    c.let(_view(c, c.tensor()))


@step(1.5)
def chain_of_views(c):
    x = c.tensor()
    for _ in range(c.pick(2, 3, 4)):
        x = c.let(_view(c, x) + c.pick("", "", "", ".clone()"))


@step(0.4)
def write_through_two_views(c):
    """As into one layer of a cache."""
    x = c.let(f"torch.stack([{c.tensor()}] * 3)")
    c.write(f"{x}[{c.pick(0, 1, '1:')}][..., {c.pick(':1', '1:', '::2', 'torch.tensor([0])')}] = 2.5")


@step(0.5)
def shuffle(c):
    """Two permutations with a reshape between them, as in splitting heads or shuffling channels."""
    x = c.tensor()
    y = c.let(f"{x}.transpose({c.axis(x)}, {c.axis(x)}).{c.pick('unflatten(-1, (2, -1))', 'flatten(-2)')}")
    c.let(f"{y}.permute({c.shuffled(range(c.rank(y)))})")


@step(4)
def mutation(c):
    x = c.tensor(writable=True)
    target = c.pick(x, x, _view(c, x), _view(c, x), f"{_view(c, x)}.contiguous()")
    y = c.broadcasting_with(x)
    forms = (".mul_(0.5)", ".relu_()", ".add_(1)", ".zero_()", ".fill_(0.75)", f".add_({y}.clone())", ".tanh_()",
             f".copy_({y}.clone())", f".masked_fill_({y} > 0.37, -1)", ".clamp_(-1, 1)",
             f".index_copy_({c.axis(x)}, torch.tensor([0]), {x}.sum({c.axis(x)}, keepdim=True))",
             f"[{x} > 0.37] += 1", "[1:] += 1")  # fmt: skip
    c.write(target + c.pick(*forms))


@step(4)
def movement(c):
    x = c.tensor()
    axis = c.axis(x)
    c.let(c.pick(
        f"torch.cat([{x}, {c.like(x)}], {axis})",
        f"torch.cat([{x}.tanh(), {x} * 2, {c.like(x)}.relu()], {c.pick(0, axis)})",
        f"torch.cat([{x}] * 7, {axis})",
        f"torch.stack([{x}, {c.like(x)}], {axis})",
        f"F.pad({x}, {[c.pick(0, 0, 1, 2, -1) for _ in range(c.pick(2, 4))]}, value={c.pick(0, 0.5)})",
        f"{x}.unsqueeze({axis}).expand(*{x}.shape[:{axis}], 2, *{x}.shape[{axis}:])",
        f"{x}.sum({axis}, keepdim=True).expand_as({x})",
        f"{x}.flip({axis})",
        f"{x}.repeat({[c.pick(1, 2) for _ in range(c.rank(x))]})",
        f"{x}.index_select({axis}, torch.arange({x}.shape[{axis}]) // 2)",
        f"{x}[{':, ' * axis}torch.tensor([0, -1])]",
    ))  # fmt: skip


@step(4)
def reduction(c):
    x = c.tensor()
    axes = sorted({c.axis(x), c.axis(x)})
    c.let(c.pick(
        f"{x}.{c.pick('sum', 'mean', 'amax', 'amin')}({axes}, keepdim={c.pick(True, False)})",
        f"{x}.{c.pick('sum', 'mean')}(-1, keepdim=True)",
        f"{x}.{c.pick('softmax', 'softmax', 'log_softmax', 'logsumexp')}({axes[0]})",
        f"{x}.cumsum({axes[0]})",
        f"({x} > 0.37).any({axes[0]}).float()",
        f"{x} * {x}.shape[{axes[0]}] / 4 + torch.arange({x}.shape[-1]) / 8",
    ))  # fmt: skip


@step(0.5)
def data_dependent(c):
    x = c.tensor()
    c.let(c.pick(f"{x}[{x} > 0.37]", f"{x}[{x}.flatten(1).sum(1) > 0.37]", f"{x} * ({x} > 0.37).sum().item() / 8"))


@step(0.3)  # Rare, since tracing one costs as much as ten other graphs.
def control_flow(c):
    x = c.tensor()
    y, z = c.like(x), c.like(x)

    def body(a, b):
        forms = ("{0}.tanh()", "{0} + {1}", "({1} * 0.5).relu()", "{1}.clone()", "{0} * {1}.sigmoid()", "{0} - {2}")
        return f"({c.pick(*forms).format(a, b, z)}).contiguous()"

    predicate = c.pick(f"{c.tensor()}.sum() > 0.37", f"{x}.shape[{c.axis(x)}] > 3")
    pair = f"{x}.clone(memory_format=torch.contiguous_format), {y}.clone(memory_format=torch.contiguous_format)"
    nested = f"cond(i > 0, lambda a, b: {body('a', 'b')}, lambda a, b: {body('b', 'a')}, (a, b))"
    count = c.pick("2", "0", f"({c.tensor()} > 0.37).sum() % 3")
    carried = f"(i + 1, {c.pick(body('a', 'b'), nested)}, {body('b', 'a')})"
    loop = f"while_loop(lambda i, a, b: i < {count}, lambda i, a, b: {carried}, (torch.tensor(0), {pair}))"
    c.let(c.pick(
        f"cond({predicate}, lambda a, b: {body('a', 'b')}, lambda a, b: {body('b', 'a')}, ({pair}))",
        f"{loop}[{c.pick(1, 2)}]",
        f"scan(lambda s, r: ((s + r).tanh().contiguous(), s * r), torch.zeros({x}.shape[1:]), {x})[{c.pick(0, 1)}]",
    ))  # fmt: skip
