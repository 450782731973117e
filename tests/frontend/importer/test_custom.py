"""A user's own operators, and selective builds of the runtime."""

import pytest
import torch
from torch.export import Dim

import ptec
from ptec.pte.model import KernelCall
from ptec.target.selective import operator_list
from tests.support import BACKENDS, Loaded, assert_same, check, compiled, exported

LIBRARY = torch.library.Library("ptec_test", "DEF")
LIBRARY.define("blend(Tensor x, Tensor? y, SymInt[] sizes, float gain, str mode='a') -> (Tensor, Tensor)")
LIBRARY.define(
    "blend.out(Tensor x, Tensor? y, SymInt[] sizes, float gain, str mode='a', *, Tensor(a!) p, Tensor(b!) q)"
    " -> (Tensor(a!), Tensor(b!))"
)
LIBRARY.impl(
    "blend", lambda x, y, sizes, gain, mode="a": (x * gain, x.new_zeros(sizes).long()), "CompositeExplicitAutograd"
)
LIBRARY.define("lonely(Tensor x) -> Tensor")
LIBRARY.impl("lonely", lambda x: x + 1, "CompositeExplicitAutograd")
LIBRARY.define("composite(Tensor x) -> Tensor")
LIBRARY.impl("composite", lambda x: x.sin() + 1, "CompositeImplicitAutograd")

ROWS = [{0: Dim("n", max=8)}]


def blended():
    return exported(lambda x: torch.ops.ptec_test.blend(x.relu(), None, [x.shape[0], 2], 3), (torch.ones(3, 4),), ROWS)


def test_an_operator_calls_its_out_variant():
    program = ptec.compile(blended())
    assert "ptec_test::blend.out" in program.operators
    method = program._executable.methods[0]
    [call] = [c for c in method.instructions if isinstance(c, KernelCall) and c.operator == "ptec_test::blend.out"]
    _, absent, _, gain, mode, first, second, _ = (method.values[index] for index in call.args)
    assert (absent, gain, type(gain), mode) == (None, 3.0, float, "a")
    assert (first.sizes, second.sizes, second.dtype.name) == ((8, 4), (8, 2), "int64")


def test_a_kernel_of_another_library_runs():
    from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401

    def model(q, k, v):
        return torch.ops.llama.custom_sdpa(q * 2, k, v, 0, None, 0.0, True)

    check(model, tuple(torch.randn(3, 1, 5, 2, 8)))


def test_an_operator_without_an_out_variant_is_refused():
    with pytest.raises(ptec.PtecError, match=r"define ptec_test::lonely\.out"):
        compiled(exported(torch.ops.ptec_test.lonely, (torch.ones(3),)))


def test_a_composite_operator_needs_no_kernel():
    source = exported(torch.ops.ptec_test.composite, (torch.ones(3),))
    assert source.graph.find_nodes(op="call_function", target=torch.ops.ptec_test.composite.default)
    program = check(torch.ops.ptec_test.composite, torch.ones(3)).program
    assert not any("ptec_test" in name for name in program.operators)


def test_an_operator_must_be_in_a_selective_build():
    needed = ptec.compile(blended()).operators
    assert ptec.compile(blended(), operators=needed).operators == needed
    with pytest.raises(ptec.PtecError, match=r"ptec_test::blend\.out"):
        compiled(blended(), operators=set(needed) - {"ptec_test::blend.out"})


def varied(x):
    y = torch.cat([x.log_softmax(1), x.cumsum(0) / 3], 1)
    y[:, 1] = x.sort(1)[1][:, 0]
    return y[:, ::2].erf(), x.max(1), x.T @ x


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_file_keeps_to_its_build_or_names_what_is_missing(backend):
    x = torch.randn(5, 4)
    source = exported(varied, (x,), ROWS)
    whole = compiled(source, backend=backend)
    text = operator_list(whole.operators)
    assert compiled(source, backend=backend, operators=text).to_bytes() == whole.to_bytes()
    assert set(text.split(",")) <= set(whole.operators)
    for missing in text.split(","):
        allowed = set(whole.operators) - {missing}
        try:
            program = compiled(source, backend=backend, operators=allowed)
        except ptec.PtecError as error:
            assert "aten::" in str(error)
        else:
            assert missing not in program.operators
            assert set(operator_list(program.operators).split(",")) <= allowed
            assert_same(Loaded(program)(x), torch.utils._pytree.tree_leaves(varied(x)))


def test_a_list_may_be_short_names_or_a_file(tmp_path):
    source = exported(torch.sin, (torch.ones(3),))
    (path := tmp_path / "operators.txt").write_text("aten::sin.out\n")
    for operators in (["sin.out"], path):
        assert compiled(source, backend="portable", operators=operators).operators == ["aten::sin.out"]
