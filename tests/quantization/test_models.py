"""Models that torchao has already quantized, against the quantized eager model."""

import copy

import pytest
import torch
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
from torch import nn
from torch.export import Dim
from torch.nn import functional
from torchao import quantization as ao
from torchao.quantization.granularity import PerAxis, PerGroup
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer.embedding_quantizer import EmbeddingQuantizer

import ptec
from ptec.backends.xnnpack.plain import FUSED
from ptec.errors import PtecWarning
from tests.quantization.support import assert_close_codes, float_share, frozen
from tests.support import BACKENDS, Loaded, assert_same, check, compiled, exported, instructions

IMAGES = ({0: Dim("batch", max=3), 2: Dim("height", min=8, max=20)},)
BATCH = ({0: Dim("batch", min=1, max=3)},)
ROWS = ({0: Dim("batch", max=4), 1: Dim("length", max=20)},)


def by_pt2e(model, calls, dims=None, **options):
    quantizer = xnnpack_quantizer.XNNPACKQuantizer()
    quantizer.set_global(xnnpack_quantizer.get_symmetric_quantization_config(**options))
    observed = prepare_pt2e(exported(model, calls[:1], dims).module(), quantizer)
    for x in calls:
        observed(x)
    converted = convert_pt2e(observed)
    return converted, torch.export.export(converted, (calls[0],), dynamic_shapes=dims)


def conversions(program, **options):
    """How many conversions between floats and codes the delegates make."""
    counts = []

    def count(stage, function):
        if stage == "schedule":
            counts.append(sum(node.op is FUSED and node.attrs.plain is ptec.ops.CAST for node in function.body.walk()))

    ptec.compile(program, _listeners=[count], **options)
    return counts[0]


class Vision(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2))
        self.depthwise, self.pointwise = nn.Conv2d(16, 16, 3, padding=1, groups=16), nn.Conv2d(16, 16, 1)
        self.up, self.head = nn.ConvTranspose2d(16, 8, 2, stride=2), nn.Linear(8, 1000)

    def forward(self, x):
        x = self.stem(x)
        x = (x + self.pointwise(self.depthwise(x).relu())) * x
        return self.head(functional.adaptive_avg_pool2d(self.up(x), 1).flatten(1))


@pytest.mark.parametrize("per_channel", [False, True])
def test_static_pt2e_stays_in_integers(per_channel):
    model = frozen(Vision)
    calls = [torch.randn(batch, 3, 12, 12) for batch in (2, 1, 3)]
    reference, program = by_pt2e(model, calls, BATCH, is_per_channel=per_channel)
    for backend in BACKENDS:
        method = Loaded(compiled(program, backend=backend, guards=False))
        for x in calls:
            want = reference(x)
            step = want.unique().diff().min()
            assert (method(x)[0] - want).abs().max() < 1.5 * step
        assert (set(instructions(method.program)) == {"delegate"}) == (backend == "xnnpack")
    assert conversions(program) == 2


def snap(x, scale=0.05, zero=3, dtype=torch.int8, limits=None):
    grid = scale, zero, *(limits or (torch.iinfo(dtype).min, torch.iinfo(dtype).max)), dtype
    operators = torch.ops.quantized_decomposed
    return operators.dequantize_per_tensor(operators.quantize_per_tensor(x, *grid), *grid)


def weight(*shape, axis=0, bits=8):
    generator, most = torch.Generator().manual_seed(1), (1 << bits - 1) - 1
    codes = torch.randint(-most, most + 1, shape, dtype=torch.int8, generator=generator)
    scales = (torch.rand(shape[axis], generator=generator) + 1) * 0.1 / most
    return lambda: torch.ops.quantized_decomposed.dequantize_per_channel(
        codes, scales, None, axis, -most, most, torch.int8
    )


MATRIX, NIBBLES, FILTER, ROW_FILTER = weight(5, 6), weight(5, 6, bits=4), weight(6, 2, 3, 3), weight(3, 4, 3)
GROUPED_UP, BIAS = weight(4, 3, 2, 2, axis=1), torch.linspace(-1, 1, 6)
INTEGER_OPERATIONS = {
    "add": lambda x: x + snap(x * x, 0.07, -100),
    "sub": lambda x: x - snap(x * x, 0.07, -100),
    "mean of rows": lambda x: x.mean(-1),
    "average pool": lambda x: functional.avg_pool2d(x, 3, 2),
    "max pool": lambda x: functional.max_pool2d(x, 3, 2, 1),
    "cat": lambda x: torch.cat([x, snap(x * x)], 1),
    "clamp": lambda x: x.clamp(-0.52, 1.01),
    "add and relu": lambda x: (x + x).relu(),
    "transpose and slice": lambda x: x.transpose(1, 3)[:, 1:4],
    "pad": lambda x: functional.pad(x, (1, 2, 0, 1)),
    "reshape": lambda x: functional.linear(snap(x.flatten(1, 2)), MATRIX()),
    "4 bits": lambda x: functional.linear(x, NIBBLES(), BIAS[:5]),
    "padded groups": lambda x: functional.conv2d(snap(functional.pad(x, (0, 1, 2, 0))), FILTER(), BIAS, groups=2),
    "conv1d": lambda x: functional.conv1d(snap(x[..., 0]), ROW_FILTER()).relu(),
    "transposed groups": lambda x: functional.conv_transpose2d(x, GROUPED_UP(), BIAS, 2, groups=2),
}


def check_within_a_step(function, step=0.05, backends=BACKENDS, **options):
    torch.manual_seed(0)
    calls = [torch.randn(batch, 4, height, 6) for batch, height in ((2, 12), (1, 8), (3, 20))]
    program = exported(function, calls[:1], IMAGES)
    for backend in backends:
        method = Loaded(compiled(program, backend=backend, **options))
        for x in calls:
            errors = (method(x)[0] - function(x)).abs() / step
            assert errors.max() < 1.01 and errors.mean() < 0.1
    return program


@pytest.mark.parametrize("name", INTEGER_OPERATIONS)
def test_no_floats_between_quantized_operations(name):
    program = check_within_a_step(lambda x: snap(INTEGER_OPERATIONS[name](snap(x))))
    assert conversions(program) == 2


@pytest.mark.parametrize(
    ("dims", "sizes", "count"),
    [
        (BATCH, [(2, 8), (1, 8), (3, 8)], 2),
        (({2: IMAGES[0][2]},), [(2, 12), (2, 8), (2, 20)], 2),
        (IMAGES, [(2, 12), (1, 8), (3, 20)], 4),  # No integer kernel is safe when both vary.
    ],
)
def test_means_when_the_input_grows(dims, sizes, count):
    def pooled(x):
        return snap(snap(x.permute(0, 2, 3, 1), zero=-11).mean((1, 2)), 0.013)

    torch.manual_seed(0)
    calls = [torch.randn(batch, 256, height, 6) for batch, height in sizes]
    program = exported(pooled, calls[:1], dims)
    method = Loaded(compiled(program))
    for x in calls:
        errors = (method(x)[0] - pooled(x)).abs() / 0.013
        assert errors.max() < 1.01 and errors.mean() < 0.1
    assert conversions(program) == count


def misread(x):
    operators, limits = torch.ops.quantized_decomposed, (-128, 127, torch.int8)
    return operators.dequantize_per_tensor(operators.quantize_per_tensor(x, 0.1, 0, *limits), 0.05, 9, *limits).relu()


OTHER_GRIDS = {
    "unsigned": lambda x: snap(functional.linear(snap(x, 0.05, 120, torch.uint8), MATRIX()), 0.05, 99, torch.uint8),
    "narrow range": lambda x: snap(x, limits=(-20, 20)),
    "16 bits": lambda x: snap(snap(x, dtype=torch.int16).tanh()),
    "function": lambda x: snap(snap(x, 0.031).sigmoid() * 3),
    "requantized": lambda x: snap(snap(x, 0.031, -50)),
    "cat of two grids": lambda x: snap(torch.cat([snap(x, 0.031), snap(x, 0.073)], -1)),
    "float result": lambda x: functional.linear(snap(x), MATRIX()),
    "far apart": lambda x: snap(snap(x, 1e-6) + snap(x)),
    "huge bias": lambda x: snap(functional.linear(snap(x, 1e-9), MATRIX(), BIAS[:5])),
    "read on another grid": misread,
}


@pytest.mark.parametrize("name", OTHER_GRIDS)
def test_other_grids(name):
    check_within_a_step(OTHER_GRIDS[name])


def test_a_pt2e_embedding_with_fractional_zero_points():
    model, tokens = frozen(lambda: nn.Sequential(nn.Embedding(1000, 64))), torch.randint(1000, (2, 5))
    observed = prepare_pt2e(exported(model, [tokens]).module(), EmbeddingQuantizer())
    observed(tokens)
    reference = convert_pt2e(observed)
    program = torch.export.export(reference, (tokens,))
    for backend in BACKENDS:
        method = Loaded(compiled(program, backend=backend))
        assert_same(method(tokens), [reference(tokens)], 1e-6)
        assert float_share(method.program, model) < 0.31


def test_float8_is_refused():
    def rounded(x):
        operators, grid = torch.ops.quantized_decomposed, (1.0, 0, -448, 448, torch.float8_e4m3fn)
        return operators.dequantize_per_tensor(operators.quantize_per_tensor(x, *grid), *grid)

    with pytest.raises(ptec.PtecError, match="use an integer type"):
        ptec.compile(exported(rounded, [torch.randn(4)]))


def test_a_build_without_the_quantized_kernels():
    names = [
        "mul",
        "add",
        "sub",
        "round",
        "clamp",
        "_to_copy",
        "mm",
        "permute_copy",
        "view_copy",
        "expand_copy",
        "gelu",
    ]
    operators = [f"aten::{name}.out" for name in names]
    check_within_a_step(OTHER_GRIDS["unsigned"], backends=["portable"], operators=operators)


def test_a_convolution_with_no_integer_kernel_is_reported():
    with pytest.warns(PtecWarning, match="stored as float32"):
        method = check(
            lambda x: functional.conv2d(x, FILTER(), groups=2), torch.randn(1, 4, 6, 6), backends=["xnnpack"]
        )
    assert instructions(method.program) == ["delegate"]


@pytest.mark.parametrize(
    ("layer", "shapes"),
    [
        (lambda: nn.Linear(256, 256), [(2, 5, 256), (1, 1, 256), (4, 20, 256)]),
        (lambda: nn.Conv2d(64, 128, 3), [(2, 64, 5, 5), (1, 64, 5, 5), (3, 64, 5, 5)]),
    ],
)
def test_dynamic_pt2e(layer, shapes):
    model, calls = frozen(lambda: nn.Sequential(layer())), [torch.randn(shape) for shape in shapes]
    dims = ROWS if len(shapes[0]) == 3 else BATCH
    reference, program = by_pt2e(model, calls, dims, is_per_channel=True, is_dynamic=True)
    for backend in BACKENDS:
        method = Loaded(compiled(program, backend=backend, guards=False))
        for x in calls:
            # XNNPACK chooses a grid for each row or image, as eager does when it is given them one at a time.
            pieces = [x] if backend == "portable" else x.reshape(-1, 1, *shapes[1][1:])
            want = torch.cat([reference(piece) for piece in pieces]).reshape(model(x).shape)
            assert_close_codes(method(x)[0], want, model(x))
        assert float_share(method.program, model) < 0.3
        assert (instructions(method.program) == ["delegate"]) == (backend == "xnnpack")


ASYMMETRIC = ao.MappingType.ASYMMETRIC
# The configuration, the most that the file may be as a share of float32, and whether XNNPACK has a kernel for it.
CONFIGS = {
    "8da4w": (ao.Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(32)), 0.19, True),
    "8da4w by channel": (ao.Int8DynamicActivationIntxWeightConfig(torch.int4, PerAxis(0)), 0.17, True),
    "8da3w": (ao.Int8DynamicActivationIntxWeightConfig(torch.int3, PerGroup(64)), 0.18, True),
    "8da8w": (ao.Int8DynamicActivationIntxWeightConfig(torch.int8, PerAxis(0)), 0.29, True),
    "8 bits only": (ao.IntxWeightOnlyConfig(torch.int8, PerAxis(0)), 0.29, True),
    "4 bits only": (ao.IntxWeightOnlyConfig(torch.int4, PerAxis(0)), 0.17, True),
    "Int8WeightOnly": (ao.Int8WeightOnlyConfig(set_inductor_config=False), 0.29, True),
    "Int8DynamicActivationInt8Weight": (
        ao.Int8DynamicActivationInt8WeightConfig(ASYMMETRIC, set_inductor_config=False),
        0.33,
        True,
    ),
    "4-bit groups only": (ao.IntxWeightOnlyConfig(torch.int4, PerGroup(32)), 0.19, False),
    "asymmetric": (ao.Int8DynamicActivationIntxWeightConfig(torch.int8, PerGroup(16), ASYMMETRIC), 0.42, False),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_tensor_subclasses(name, recwarn):
    config, share, is_native = CONFIGS[name]
    model = frozen(lambda: nn.Sequential(nn.Linear(256, 256), nn.ReLU()))
    calls = [torch.randn(*shape, 256) for shape in ((2, 5), (1, 1), (4, 20))]
    ao.quantize_(reference := copy.deepcopy(model), config)
    program = torch.export.export(reference, (calls[0],), dynamic_shapes=ROWS)
    for backend in BACKENDS:
        method = Loaded(compiled(program, backend=backend))
        for x in calls:
            assert_close_codes(method(x)[0], reference(x), model(x))
        assert float_share(method.program, model) < share
    assert any("decoded at every call" in str(warning.message) for warning in recwarn) != is_native


@pytest.mark.parametrize("mapping", [ao.MappingType.SYMMETRIC, ASYMMETRIC])
@pytest.mark.parametrize(("dtype", "granularity"), [(torch.int8, PerAxis(0)), (torch.int4, PerGroup(32))])
def test_embeddings_from_a_pt2(dtype, granularity, mapping, tmp_path):
    model = frozen(lambda: nn.Sequential(nn.Embedding(1000, 64)))
    config = ao.IntxWeightOnlyConfig(dtype, granularity, mapping)
    ao.quantize_(reference := copy.deepcopy(model), config, lambda module, _: isinstance(module, nn.Embedding))
    calls = [torch.randint(1000, shape) for shape in ((2, 5), (1, 1), (4, 20))]
    torch.export.save(exported(reference, calls[:1], ROWS), tmp_path / "table.pt2")
    for backend in BACKENDS:
        method = Loaded(compiled(tmp_path / "table.pt2", backend=backend))
        for tokens in calls:
            assert_same(method(tokens), [reference(tokens)], 1e-6)
        assert float_share(method.program, model) < (0.31 if dtype is torch.int8 else 0.22)
