"""Holds the table of kernels against the installed runtime and PyTorch."""

import re
import subprocess
import sys
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch

from ptec.dtypes import DType
from ptec.errors import PtecError
from ptec.target import RELEASES, Target, find
from ptec.target.call import overflows, promoted, rounds_in_half
from ptec.target.caveats import CAVEATS
from ptec.target.limits import LIMITS
from ptec.target.names import matches
from tests.target.calls import calls_of
from tests.target.probe import INSTALLED, Described, Probe, overload, portable_lib, run_primitive

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # Eager's, about the awkward calls.

REALS = ["float32", "float64", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool"]
DTYPES = [getattr(torch, name) for name in (*REALS, "complex64", "complex128")]
ATEN = [kernel for kernel in INSTALLED.kernels if kernel.name.startswith("aten::") and kernel.library != "prim"]
QUANTIZED = [kernel for kernel in INSTALLED.kernels if kernel.library == "quantized" and calls_of(kernel.name)]
UNREPEATABLE = {"aten::empty.out", "aten::rand.out", "aten::randn.out"}
USELESS = {"aten::max_pool2d_with_indices_backward.grad_input"}


def probes(kernel, dtypes=DTYPES):
    every = (Probe(kernel, call, dtype) for call in calls_of(kernel.name) for dtype in dtypes)
    return [probe for probe in every if probe.expected is not None]


def tensor(*shape, dtype=DType.float32):
    return Described(dtype, shape)


def size(lo, hi):
    return SimpleNamespace(lo=lo, hi=hi)


@pytest.fixture(scope="module")
def registered():
    import_module("executorch.exir.passes._quant_patterns_and_replacements")  # Eager's quantized operators.
    import_module("executorch.kernels.quantized")
    names = set(portable_lib._get_operator_names())
    if INSTALLED.release != "1.6" or torch.__version__ >= "2.15":  # The llama library links against its own torch.
        import_module("executorch.extension.llm.custom_ops.custom_ops")
        return set(portable_lib._get_operator_names()), INSTALLED.kernels
    return names, [kernel for kernel in INSTALLED.kernels if kernel.library != "llama"]


def test_the_table_has_the_kernels_of_the_runtime(registered):
    names, kernels = registered
    ours = {kernel.name for kernel in kernels}
    assert ours <= names
    assert {name for name in names - ours if name.startswith(("aten::", "executorch_prim::"))} == set()


def test_signatures_are_those_of_pytorch(registered):
    def spelled(argument):
        text = str(argument.real_type).replace("SymInt", "int").replace("number", "Scalar")
        for _ in range(2):
            text = re.sub(r"List\[([\w?]+)\]", r"\1[]", re.sub(r"Optional\[(\w+(\[\])?)\]", r"\1?", text))
        return argument.name, text

    for kernel in registered[1]:
        if kernel.name.startswith(("aten::", "llama::")) and kernel.library != "prim":
            assert list(map(spelled, overload(kernel.name)._schema.arguments)) == [*kernel.parameters, *kernel.outs]
            if kernel.functional:
                assert list(map(spelled, overload(kernel.functional)._schema.arguments)) == list(kernel.parameters)


@pytest.mark.usefixtures("registered")
@pytest.mark.parametrize("kernel", [k for k in ATEN + QUANTIZED if k.name not in UNREPEATABLE | USELESS], ids=repr)
def test_every_call_that_is_not_refused_matches_eager(kernel):
    accepted = [probe for probe in probes(kernel) if not probe.refusal()]
    assert accepted
    for probe in accepted:
        probe.check(dynamic=not probe.refusal(dynamic=True))


@pytest.mark.parametrize("kernel", [k for k in ATEN if k.in_place or k.updates_self], ids=repr)
def test_an_out_may_lie_over_the_inputs_that_the_table_says(kernel):
    checked = 0
    for probe in probes(kernel, [torch.float32, torch.int32, torch.complex64]):
        out = probe.expected[0]
        for name, value in probe.arguments.items():
            alike = torch.is_tensor(value) and (value.shape, value.dtype) == (out.shape, out.dtype)
            if alike and (kernel.in_place or name == "self") and not probe.refusal():
                probe.check(over=name)
                checked += 1
    assert checked or kernel.dtypes.get("out") == {DType.bool} or kernel.name.startswith("aten::logical")


@pytest.mark.skipif(INSTALLED.release != "1.4", reason="A later release may have mended these.")
@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("add.out", "wrong operand"),
        ("mul.out", "lower rank"),
        ("le.Tensor_out", "swap booleans"),
        ("eq.Scalar_out", "round the scalar"),
        ("remainder.Tensor_out", "cannot be int64"),
        ("floor.out", "cannot be int64"),
        ("sum.IntList_out", "adds in float32"),
        ("cumsum.out", "cannot be bfloat16"),
        ("var_mean.correction_out", "mean is NaN"),
        ("_log_softmax.out", "cannot be float64"),
        ("native_layer_norm.out", "cannot be float64"),
        ("cat.out", "cannot mix"),
        ("cat.out", "empty result"),
        ("bmm.out", "inner size"),
        ("addmm.out", "beta is 0"),
        ("convolution.out", "1 or 2 dimensions"),
        ("constant_pad_nd.out", "negative"),
        ("upsample_nearest2d.vec_out", "eager ignores"),
        ("max_pool2d_with_indices_backward.grad_input", "without clearing"),
        ("index_put_", "whole slices"),
    ],
)
def test_a_limit_is_real(name, reason):
    refused = [probe for probe in probes(find(f"aten::{name}")) if reason in (probe.refusal() or "")]
    with pytest.raises(AssertionError, match="differs from eager"):
        for probe in refused:
            probe.check()


@pytest.mark.parametrize(
    ("name", "arguments", "reason"),
    [
        ("add.out", lambda n: {"self": tensor(n, 1, 4), "other": tensor(3, 4), "alpha": 1}, "lower rank"),
        ("add.out", lambda n: {"self": tensor(n), "other": tensor(3, n), "alpha": 2}, "wrong operand"),
        ("squeeze_copy.dim_out", lambda n: {"self": tensor(n), "dim": 0}, "changes rank"),
        ("amax.out", lambda n: {"self": tensor(n, 3), "dim": (1,)}, "empty"),
        ("view_copy.out", lambda n: {"self": tensor(n, 3), "size": (n, -1)}, "may be 0"),
        ("constant_pad_nd.out", lambda n: {"self": tensor(3), "pad": (0, n), "value": 0}, "negative"),
    ],
)
def test_a_dynamic_size_is_refused_unless_its_bounds_make_it_safe(name, arguments, reason):
    kernel = find(f"aten::{name}")
    assert reason in kernel.refusal(arguments(object()), [tensor()])
    assert kernel.refusal(arguments(size(2, 9)), [tensor()]) is None


@pytest.mark.parametrize(
    ("name", "arguments", "result"),
    [
        ("add.Scalar", (2, 0.5), 2.5),
        ("floordiv.Scalar", (-7, 2), -4),
        ("floordiv.int", (-7, 2), -3),
        ("mod.Scalar", (-7, 3), -1),
        ("truediv.Scalar", (1, 2), 0.5),
        ("sym_max.Scalar", (1, 2), 2),
        ("le.Scalar", (1, 1.0), True),
        ("round.Scalar", (2.5,), 2),
        ("sym_not.Scalar", (True,), False),
        ("sym_ite.Scalar", (False, 1, 2), 2),
    ],
)
def test_primitives_take_no_return_slot(name, arguments, result):
    kernel = find(f"executorch_prim::{name}")
    assert kernel.argument_count == len(arguments) + 1
    assert run_primitive(kernel, arguments) == result


def test_only_some_dtypes_can_be_read_as_a_scalar():
    kernel = find("aten::_local_scalar_dense")
    for dtype in DTYPES:
        one = torch.ones((), dtype=dtype)
        if not kernel.refusal({"self": tensor(dtype=DType[str(dtype).removeprefix("torch.")])}, []):
            assert run_primitive(kernel, [one]) == 1
    assert "float16" in kernel.refusal({"self": tensor(dtype=DType.float16)}, [])


def test_rank_is_limited():
    deep = tensor(*[1] * 17)
    assert "rank 17" in find("aten::neg.out").refusal({"self": deep}, [deep])


def test_promotion_and_ranges_are_those_of_pytorch():
    for a in REALS:
        for b in REALS:
            ours = promoted([tensor(dtype=DType[a]), tensor(dtype=DType[b])])
            assert getattr(torch, ours.name) is torch.promote_types(getattr(torch, a), getattr(torch, b))
    for name in REALS[:-1]:
        dtype = getattr(torch, name)
        limits = (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype)
        assert not overflows(limits.min, DType[name]) and not overflows(limits.max, DType[name])
        assert name == "float64" or overflows(limits.max * 2, DType[name])
    for name in ("float16", "bfloat16"):
        for number in (0, 0.5, -0.3, 257, 2049, -2048, 1e-9, 2**-24, 1e9, float("inf")):
            exact = torch.tensor(float(number)).to(getattr(torch, name)).item() == number
            assert rounds_in_half(number, DType[name]) != exact


def test_limits_caveats_and_dtypes_name_what_exists():
    kernels = Target(RELEASES[-1]).kernels
    for pattern in {pattern for entry in (*LIMITS, *CAVEATS) for pattern in entry[0]}:
        assert any(matches(kernel.name, (pattern,)) for kernel in kernels), pattern
    for kernel in kernels:
        tensors = {p.name for p in (*kernel.parameters, *kernel.outs) if p.type.startswith("Tensor")}
        assert set(kernel.dtypes) - {""} <= tensors, kernel
        assert "" in kernel.dtypes or set(kernel.dtypes) == tensors, kernel


def test_releases_differ_in_their_kernels():
    assert Target("1.4.1").for_functional("aten::cummin") is None
    assert Target("1.6").for_functional("aten::cummin") is find("aten::cummin.out")
    assert Target().kernel("aten::linear.out").library == "optimized"
    assert Target().for_functional("aten::linear") is None
    with pytest.raises(PtecError, match=r"'1\.3'.*1\.4, 1\.5, 1\.6"):
        Target("1.3")


def test_the_table_loads_without_torch():
    code = "import sys, ptec.target.selective; ptec.target.Target().kernels; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
