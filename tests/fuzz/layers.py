"""Steps that are layers, with the neighbours that ptec or XNNPACK may fuse into them."""

from tests.fuzz import values
from tests.fuzz.steps import Makers

MAKERS = Makers()
step = MAKERS.step

_LOWEST = "torch.finfo(torch.float32).min"
_CLAMPS = ("{}.relu()", "F.relu6({})", "{}.clamp(min=1e-6)", "{}.clamp(max=0.5)", "{}.clamp(-1, 2)", "F.hardtanh({})",
           "{}.clamp(1, 3)", "{}.clamp(max=-1)", "torch.maximum({}, torch.tensor(0.25))",
           "torch.minimum(torch.tensor([1.5]), {})")  # fmt: skip
_SCALARS = ("{} * 2", "{} * -0.5", "{} + 1", "{} - 1.5", "3 - {}", "{} / 4", "{} / 3", "{} * 1", "{} + 0.0", "{} * 0",
            "-{}", "{0} * {0}", "{0} - {0}", "{0} + {0}", "{}.abs()", "{0} * {0}.sigmoid()", "{}.clone()")  # fmt: skip


def followers(c, x):
    """Up to three activations or scalar operations in a row."""
    forms = c.pick(_CLAMPS, _CLAMPS, _SCALARS, _CLAMPS + _SCALARS)
    for _ in range(c.pick(0, 0, 1, 2, 2, 3)):
        x = c.let(c.pick(*forms).format(x))
    return x


@step(2)
def fusable_chain(c):
    x = c.tensor()
    followers(c, c.let(c.pick(f"{x} {c.pick(*'+-*/')} {c.broadcasting_with(x)}", c.pick(*_SCALARS).format(x))))


def _linear(c, x, width):
    return c.let(f"F.linear({x}, {c.weight(width, c.size(x, -1))}, {c.pick(c.weight(width), None)})")


@step(2)
def linear(c):
    x, width = c.tensor(), c.pick(1, 2, 4, 6)
    if c.chance(0.7):
        y = _linear(c, x, width)
    else:
        y = c.let(f"{x} @ {c.weight(c.size(x, -1), width)}{c.pick('', '', '.half().float()')}")
    followers(c, c.let(f"{y} * {c.weight(width)} + {c.weight(width)}") if c.chance(0.3) else y)


@step(1)
def feed_forward(c):
    x = c.tensor()
    hidden = _linear(c, x, 8)
    forms = ("{}.relu()", "F.gelu({})", "F.silu({0}[..., :4]) * {0}[..., 4:]", f"{{}} * {c.weight(8)}.tanh()")
    _linear(c, c.let(c.pick(*forms).format(hidden)), c.pick(1, 2))


@step(0.3)
def sliced_projections(c):
    x = c.tensor()
    a, b = _linear(c, x, 4), _linear(c, x, 6)
    c.let(f"{a}[..., :2] * {b}[..., 3:5] + {a}[..., 2:]")


@step(1.5)
def product(c):
    x = c.tensor()
    y = c.like(x)
    followers(c, c.let(c.pick(f"{x} @ {y}.mT", f"{x}.mT @ {y}", f"{x}[None] @ {y}.mT.expand(2, *{y}.mT.shape)")))


@step(1.5)
def normalization(c):
    x = c.tensor()
    eps = c.pick(0.1, 1e-5, 1e-5, 1e-12)
    if c.shape(x)[-1] is None:
        forms = (f"F.layer_norm({x}, {x}.shape[-1:], eps={eps})",)
    elif c.chance(0.7):
        width = c.size(x, -1)
        affine = c.pick("", f", {c.weight(width)}, {c.weight(width)}")
        forms = (f"F.layer_norm({x}, [{width}]{affine}, eps={eps})", f"F.rms_norm({x}, [{width}], eps={eps})")
    else:
        width = c.size(x, 1 % c.rank(x))
        statistics = f"{c.weight(width)}, {c.weight(width, fill=values.squares)} + 1, {c.weight(width)}"
        forms = (f"F.batch_norm({x}, {statistics})", f"F.group_norm({x}, {c.pick(1, width)}, eps={eps})")
    followers(c, c.let(c.pick(forms[0], *forms)))


def _image(c, ranks):
    """A tensor of one of these ranks, perhaps freshly padded."""
    x = c.tensor()
    if c.rank(x) < min(ranks):
        x = c.let(f"{x}[{', '.join(['None'] * (c.pick(*ranks) - c.rank(x)))}]")
    if c.chance(0.3):
        pads = [c.pick(0, 1, 1, 2) for _ in range(c.pick(2, 4, 4, 6))]
        x = c.let(f"F.pad({x}, {pads}, value={c.pick(0, 0, 0, 0.5, '-inf')})")
    return x


@step(3)
def convolution(c):
    x = _image(c, (3, 4))
    channels, width, spatial = c.size(x, 1), c.pick(1, 2, 4), min(2, c.rank(x) - 2)
    kernel = [c.pick(1, 2, 3) for _ in range(spatial)]
    options = f"stride={c.pick(1, 1, 2)}, padding={c.pick(0, 1)}{c.pick('', '', '', ', dilation=2')}"
    bias = c.pick(c.weight(width), None)
    y = c.let(c.pick(
        f"F.conv{spatial}d({x}, {c.weight(width, channels, *kernel)}, {bias}, {options})",
        f"F.conv{spatial}d({x}, {c.weight(width, channels, *kernel)}, {bias}, {options})",
        f"F.conv{spatial}d({x}, {c.weight(channels, 1, *kernel)}, groups={channels}, {options})",
        f"F.conv_transpose{spatial}d({x}, {c.weight(channels, width, *kernel)}, {bias}, {options})",
        f"F.conv{spatial}d({x}, {c.weight(width, channels, *kernel)} * {x}.amax(), {bias}, {options})",
    ))  # fmt: skip
    followers(c, y)


@step(2)
def pooling(c):
    x = _image(c, (4,))
    options = f"{c.pick(2, 3, 3)}, stride={c.pick(1, 1, 2)}, padding={c.pick(0, 1)}, ceil_mode={c.chance(0.2)}"
    y = c.let(c.pick(
        f"F.max_pool2d({x}, {options})",
        f"F.max_pool2d({x}, {options})",
        f"F.avg_pool2d({x}, {options}, count_include_pad={c.chance(0.5)})",
        f"F.avg_pool2d({x}, {options}, count_include_pad={c.chance(0.5)})",
        f"F.adaptive_avg_pool2d({x}, 1)",
        f"F.interpolate({x}, ({c.pick(2, 5)}, 4), mode='bilinear', align_corners={c.chance(0.5)})",
    ))  # fmt: skip
    followers(c, y)


def _heads(c):
    """Queries, keys and values. The keys and values may be shorter, or shared between heads."""
    q = c.tensor()
    if c.rank(q) < 3:
        q = c.let(f"{q}[None]" if c.rank(q) == 2 else f"{q}[None, :, None]")
    k, v = c.like(q), c.like(q)
    if c.chance(0.2):
        k = v = c.let(f"{k}[..., 1:, :]")
    elif c.rank(q) == 4 and c.chance(0.4):
        k = v = c.let(
            c.pick(f"{k}[:, :1].expand_as({k})", f"{k}[:, ::2, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)")
        )
    return q, k, v


def _hidden(c, q, k):
    """A mask that is true for the scores to leave out. All but the causal one can leave a row without any."""
    return c.pick(
        f"torch.ones({q}.shape[-2], {k}.shape[-2], dtype=torch.bool).triu(1)",
        f"torch.ones({q}.shape[-2], {k}.shape[-2], dtype=torch.bool).triu({c.pick(0, 1)})",
        f"({k}[..., None, :, 0] < 0.37)",
        f"({k}[..., None, :, -1] > 0.37)",
        f"({q}[..., :1] < 0.37)",
        f"({q}[..., :1] > {k}[..., None, :, -1] + 0.37)",
    )


@step(1.5)
def fused_attention(c):
    q, k, v = _heads(c)
    hidden = _hidden(c, q, k)
    bias = f"torch.where({hidden}, {c.pick('-inf', -1e9, -1e4, _LOWEST)}, {c.pick(0.0, 0.5)})"
    mask = c.pick("None", "is_causal=True", f"~{hidden}", f"~({hidden} | {_hidden(c, q, k)})", bias)
    c.let(f"F.scaled_dot_product_attention({q}, {k}, {v}, {mask}{c.pick('', '', ', scale=0.5')})")


def _spoiled(c, k):
    """Keys with rubbish in some rows, and the mask that keeps those out of the result."""
    rows = c.pick(f"torch.arange({k}.shape[-2])[None] % 3 == 1", f"{k}[..., None, :, 0] < 0.37")
    mask = c.let(rows)
    return c.let(f"{k}.masked_fill({mask}.mT, {c.pick('nan', 'inf', 1e30)})"), mask


@step(3)
def written_attention(c):
    q, k, v = _heads(c)
    masks = [_hidden(c, q, k) for _ in range(c.pick(0, 1, 1, 2, 2, 2))]
    if masks and c.chance(0.35):
        k, masks[0] = _spoiled(c, k)
    # One line, since the scores alone may be far too large to judge, and any other use of them prevents the fusion.
    scores = f"({q} @ {k}.mT{c.pick('', ' / 2', ' * 0.125')})"
    for mask in masks:
        fill = c.pick("-inf", "-inf", -1e9, -1e9, -1e4, -1e30, _LOWEST)
        scores = c.pick(
            f"{scores}.masked_fill({mask}, {fill})",
            f"{scores}.masked_fill({mask}, {fill})",
            f"torch.where(~{mask}, {scores}, {fill})",
            f"({scores} + torch.where({mask}, {fill}, 0.0))",
        )
    if c.chance(0.2):
        scores = c.pick(f"({scores} * 0.5)", f"({scores} + {v}[..., None, :, 0])")
    c.let(f"{scores}.softmax(-1){c.pick('', '', '', '', '.nan_to_num()')} @ {v}")
