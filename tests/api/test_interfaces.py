"""What a caller must know of a method's inputs and outputs, and the files that inputs come in."""

import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree

from ptec import compile as ptec_compile
from ptec import load
from ptec.errors import PtecWarning
from ptec.target import Target
from tests.cli.support import MLP, ptec, script  # noqa: F401
from tests.support import exported

WEIGH = """
class Weigh(nn.Module):
    def forward(self, a, scale, extra):
        return a + scale * extra["b"] + 100 * extra["c"]
build = Weigh(), (torch.ones(1), 10, {"b": torch.ones(1), "c": torch.ones(1)})
"""
A, B, C = np.float32([[1], [2], [3]])


def test_a_channels_last_input_is_warned_of_and_shown(tmp_path):
    image = torch.randn(4, 5, 3).permute(2, 0, 1)[None]
    with pytest.warns(PtecWarning, match=r"channels-last.*\.contiguous\(\)") as caught:
        program = ptec_compile(torch.nn.ReLU(), (image,))
    assert caught[0].filename == __file__
    program.save(tmp_path / "m.pte")
    assert "[1, 3, 4, 5] channels-last" in str(program)
    assert "[1, 3, 4, 5] channels-last" in str(load(tmp_path / "m.pte"))
    with warnings.catch_warnings():
        warnings.simplefilter("error", PtecWarning)
        assert "channels-last" not in str(ptec_compile(torch.nn.ReLU(), (image.contiguous(),)))


@pytest.mark.parametrize("literal", [None, "mean"])
def test_an_input_that_swift_and_java_cannot_pass_is_warned_of(literal):
    with pytest.warns(PtecWarning, match=f"of forward is {literal!r}.*Swift"):
        ptec_compile(exported(lambda x, _: x + 1, (torch.ones(1), literal)))


def test_an_output_of_none_is_warned_of_but_no_string():
    with pytest.warns(PtecWarning, match="forward returns None as output 1.*Swift"):
        ptec_compile(exported(lambda x: (x + 1, None), (torch.ones(1),)))
    with pytest.warns(PtecWarning, match="labels returns None"):
        ptec_compile({}, constant_methods={"labels": ["cat", None]})
    with warnings.catch_warnings():
        warnings.simplefilter("error", PtecWarning)
        ptec_compile({}, constant_methods={"labels": ["cat", "dog"]})


def test_pytorch_still_reads_the_tree_of_the_inputs():
    program = exported(lambda x, rest: x + rest["y"], (torch.ones(1), {"y": torch.ones(1)}))
    [method] = ptec_compile(program)._executable.methods
    assert pytree.treespec_loads(method.input_tree) == program.call_spec.in_spec


def test_named_tensors_go_to_the_inputs_of_their_names(ptec):  # noqa: F811
    def run(*given):
        ended = ptec("run", "m.pte", *(word for path in given for word in ("-i", path)), "-o", "OUT.NPY")
        return np.load("OUT.NPY").item(), ended.err

    ptec("compile", script(WEIGH), "-o", "m.pte")
    np.savez("named.npz", extra_c=C, A=A, b=B)
    np.savez("unnamed.npz", A, B, C)
    np.savez("some.npz", c=C, a=A)
    np.save("b.npy", B)
    torch.save({"extra": {"c": torch.tensor(C), "b": torch.tensor(B)}, "a": torch.tensor(A)}, "nested.pt")
    for given in (["named.npz"], ["unnamed.npz"], ["some.npz", "b.npy"], ["nested.pt"]):
        assert run(*given) == (321, "")
    np.savez("other.npz", first=A, second=B, third=C)
    result, said = run("other.npz")
    assert result == 321
    assert "are a, extra_b, extra_c, so first, second, third went by position" in said


def test_big_endian_arrays_and_upper_case_names(ptec):  # noqa: F811
    ptec("compile", script(MLP, "MODEL.PY"), "-o", "M.PTE")
    x = np.random.default_rng(0).normal(size=(2, 4)).astype("float32")
    np.save("x.npy", x)
    with open("X.NPY", "wb") as single, open("X.NPZ", "wb") as archive:
        np.save(single, np.asfortranarray(x.astype(">f4")))
        np.savez(archive, x.astype(">f4"))
    ptec("run", "M.PTE", "-i", "x.npy", "-o", "want.npy")
    for name in ("X.NPY", "X.NPZ"):
        ptec("run", "M.PTE", "-i", name, "-o", "GOT.NPZ")
        assert np.array_equal(np.load("GOT.NPZ")["arr_0"], np.load("want.npy"))
    ptec("compile", script(MLP), "-o", "MODEL.PY", ok=False).assert_fails_with("would overwrite a model's source")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("text", ["# Modèle\naten::add.Scalar_out\nmul.out\n", "- op: add.Scalar_out\n- op: mul.out\n"])
def test_an_operator_list_in_any_encoding(tmp_path, encoding, text):
    path = Path(tmp_path, "ops.txt")
    path.write_text(text, encoding=encoding, newline="\r\n")
    assert Target(operators=path).operators == {"aten::add.Scalar_out", "aten::mul.out"}


@pytest.mark.parametrize("form", [list, ",".join])
def test_an_operator_list_in_upper_case(form):
    target = Target(operators=form(["ATEN::ADD.SCALAR_OUT", "MUL.OUT", "MY::TWICE.OUT"]))
    assert target.kernel("aten::add.Scalar_out") and target.kernel("aten::mul.out") and target.selects("my::twice.out")
    assert not target.kernel("aten::add.out")
    with pytest.warns(PtecWarning, match="no kernel named ATEN::ADD.TENSOR"):
        Target(operators=form(["ATEN::ADD.TENSOR"]))
