"""Steps at which a small error becomes a large one: casts, comparisons, indices, and the edges of domains."""

from tests.fuzz.steps import Makers

MAKERS = Makers()
step = MAKERS.step


def _exact(c):
    """A result that eager gets exactly from whole numbers, and a faster formula may not."""
    x = c.tensor()
    x = c.let(c.pick(f"({x} > 0.37).float()", f"({x} * 4).round()")) if c.chance(0.5) else x
    axis, factor = c.axis(x), c.pick(3, 7, 41, 49)
    return c.let(c.pick(
        f"{x}.sum({axis})",
        f"{x}.sum({axis}, keepdim=True)",
        f"{x}.sum()",
        f"{x}.mean({axis}, keepdim=True)",
        f"{x}.mean({axis}) * {x}.shape[{axis}]",
        f"{x}.cumsum({axis})",
        f"{x}.abs().sqrt()",
        f"({x} * {x}).sqrt()",
        f"{x}.norm(dim={axis})",
        f"{x} * {factor} / {factor}",
        f"{x} / {x}.amax({axis}, keepdim=True)",
        f"{x}.abs() ** {c.pick(0.5, 2, 3)}",
        f"({x} - {x}.amax({axis}, keepdim=True)).exp()",
        f"(2 ** {x}.clamp(0, 12)).log2()",
        f"({x}.half() * {factor}).floor().float()",
    ))  # fmt: skip


@step(5)
def discrete(c):
    x = _exact(c) if c.chance(0.7) else c.tensor()
    whole = c.pick(0, 1, 2, 3)
    c.let(c.pick(
        f"{x}.{c.pick('long', 'int', 'bool')}()",
        f"{x}.long().float()",
        f"{x}.{c.pick('floor', 'ceil', 'trunc', 'round', 'sign', 'frac')}()",
        f"{x} {c.pick('==', '>=', '<=', '<', '!=')} {c.pick(whole, f'{x}.round()')}",
        f"({x} {c.pick('==', '>=', '>')} {c.broadcasting_with(x)}).float()",
        f"{x} {c.pick('//', '%')} {c.pick(1, 2, -3, f'{x}.round()')}",
        f"{c.weight(5)}[{x}.long() % 5]",
        f"{x}.{c.pick('argmax', 'argmin')}({c.pick('', -1)})",
    ))  # fmt: skip


@step(0.7)
def last_token(c):
    x = c.tensor()
    axis = c.axis(x)
    mask = c.let(f"({c.like(x)} > {c.pick(0.37, -0.37)}).float()")
    count = c.let(f"{mask}.sum({axis}, keepdim=True)")
    c.let(f"{x}.gather({axis}, ({count}.long() - 1).clamp(min=0))")


@step(2.5)
def integers(c):
    x = c.tensor()
    a = c.let(f"({x} * 4).{c.pick('long', 'long', 'int')}()")
    b = c.pick(3, -2, f"({c.like(x)}.abs().long() + 1)")
    positions = f"torch.arange({x}.shape[-1])"
    y = c.let(c.pick(
        f"{a} {c.pick('//', '%', '&', '|', '^', '*', '/')} {b}",
        f"{a}.fmod({b})",
        f"{a}.clamp(-9, 9) ** {c.pick(2, 3, f'({a} % 4)')}",
        f"{a} {c.pick('<<', '>>')} {c.pick(2, f'({a} % 7 - 1)')}",
        f"{a}.{c.pick('sum', 'cumsum', 'amax')}({c.axis(x)})",
        f"({a} > 0) {c.pick('<=', '<=', '&', '|', '^')} ({a} % 2 == 0)",
        f"~~({a} > 0)",
        f"({a} > 0).long().float()",
        f"torch.where({positions} {c.pick('>= 0', '< 0', '< 3', '<= 8')}, {x}, 2.0)",
        f"torch.where({positions}[1:] > 0, {x}[..., 1:], 2.0)",
        f"F.embedding(({a} % 5).expand(2, *{a}.shape), {c.weight(5, 2)})",
    ))  # fmt: skip
    if c.chance(0.4):
        c.let(f"{y}.float()")


@step(1.5)
def standardize(c):
    x = c.tensor()
    axis = c.pick(-1, -1, c.axis(x))
    if c.chance(0.3):
        x = c.let(f"({x}.amax({axis}, keepdim=True) * 4).round() + {c.pick(0, 100)} + torch.zeros_like({x})")
    over, eps = f"{axis}, keepdim=True", c.pick(1e-5, 1e-8, 1e-12, 1e-30)
    centred = c.let(f"{x} - {x}.mean({over})")
    c.let(c.pick(
        f"{centred} / ({x}.std({over}, correction={c.pick(0, 1)}) + {eps})",
        f"{centred} * ({x}.var({over}, correction=0) + {eps}).rsqrt()",
        f"{centred} / ({centred}.square().mean({over}) + {eps}).sqrt()",
        f"{centred} / {centred}.abs().amax({over}).clamp(min={eps})",
        f"F.normalize({centred}, dim={axis})",
    ))  # fmt: skip


def _special(c, x):
    """A result in which the graph itself has made infinities, NaN or subnormals."""
    return c.let(c.pick(
        f"{x}.masked_fill({c.like(x)} > 0.37, {c.pick('inf', '-inf', 'nan')})",
        f"{x}.abs().masked_fill({c.like(x)} > 0.37, inf)",
        f"torch.where({x} < 0.37, {x}, {c.pick('inf', '-inf', 'nan')})",
        f"{x}.relu().log()",
        f"({x} > 0.37).float().log()",
        f"({x}.relu() + {c.pick(1e-45, 1e-40, 1e-38, 1e-30)}).{c.pick('log', 'rsqrt', 'sqrt')}()",
        f"{x}.clamp(min={c.pick(1e-45, 1e-38, 0)}).{c.pick('log', 'rsqrt')}()",
        f"{x}.relu() / {c.like(x)}.relu()",
        f"{x}.{c.pick('sqrt', 'log', 'rsqrt', 'reciprocal', 'acos')}()",
        f"({x}.round() * 100).exp()",
    ))  # fmt: skip


@step(2.5)
def special_values(c):
    x = _special(c, c.tensor()) if c.chance(0.8) else c.tensor()
    axis = c.axis(x)
    forms = ("{}.sqrt()", "{}.exp()", "(-{}).exp()", "{}.log()", "{}.sigmoid()", "{}.tanh()", "{}.relu()", "{} * 0",
             "{}.clamp(-2, 2)", "{} + 1", "{0} - {0}", "1 / {}", "torch.minimum({0}, {0}.flip(0))", "F.gelu({})",
             f"{{}}.softmax({axis})", f"{{}}.amin({axis})", f"{{}}.sum({axis})", f"{{}}.mean({axis})")  # fmt: skip
    for _ in range(c.pick(0, 1, 1, 2)):
        x = c.let(c.pick(*forms).format(x))
    tests = ("{}.isnan()", "{}.isinf()", "{}.isfinite()", "{}.nan_to_num(0.5, 2, -2)", "{}.isfinite().all()",
             "torch.where({0}.isfinite(), {0}, 0.0)", "{0} != {0}", "{} == inf")  # fmt: skip
    if c.chance(0.6):
        c.let(c.pick(*tests).format(x))


@step(0.7)
def sign_of_zero(c):
    x = c.tensor()
    zeros = c.let(c.pick(f"{x} * 0", f"-{x}.relu()", f"({x} / 8).{c.pick('round', 'ceil', 'trunc')}()"))
    y = c.let(c.pick("{} + 0.0", "{} - 0.0", "0.0 - {}", "{} + -0.0", "{} * 1", "-{}", "{}.abs()").format(zeros))
    c.let(c.pick(f"1 / {y}", f"torch.atan2({y}, -torch.ones_like({y}))", f"(1 / {y}).clamp(-1, 1)"))


@step(0.5)
def small_sizes(c):
    """Python takes another path, or an operator gives another rank, where a size is 0 or 1."""
    x = c.tensor()
    size = f"{x}.shape[{c.axis(x)}]"
    c.let(c.pick(
        f"{x} + 1 if {x}.numel() == 0 else {x} * 2",
        f"{x}.new_zeros(()) if {x}.numel() == 0 else {x}.mean()",
        f"{x} * 2 if {size} > 1 else {x} + 1",
        f"{x} / ({size} - 1 or 1)",
        f"{x} / max({size}, 1)",
        f"{x}.squeeze().sum(0)",
    ))  # fmt: skip
