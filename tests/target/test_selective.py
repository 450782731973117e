import pytest

from ptec.errors import BadFileError, PtecError, PtecWarning
from ptec.target import Target
from ptec.target.selective import operator_list, parse_operators, read_operators

BOTH = {"aten::add.out", "my::twice.out"}


@pytest.mark.parametrize(
    "text",
    [
        "aten::add.out,my::twice.out",
        "aten::add.out my::twice.out",
        "# Ours\nadd.out,\r\n\nmy::twice.out  # The user's\n",
        '-DEXECUTORCH_SELECT_OPS_LIST="aten::add.out, my::twice.out"',
        "- aten::add.out\n- my::twice.out\n",
        "- op: add.out\n  kernels: []\n- func: my::twice.out(Tensor x, *, Tensor(a!) out) -> Tensor(a!)\n",
        "include_all_operators: false\noperators:\n  aten::add.out: {is_root_operator: true}\n  my::twice.out: {}\n",
    ],
)
def test_every_form_of_list_is_read(text):
    assert parse_operators(text) == BOTH


def test_yaml_can_select_all_overloads_or_everything():
    assert parse_operators("operators:\n  aten::add: {include_all_overloads: true}") == {
        "aten::add.out",
        "aten::add.Scalar_out",
    }
    assert parse_operators("include_all_operators: true\noperators: {}") is None


@pytest.mark.parametrize("text", ["aten::add.out;x", "- op: [", "- op: 3", "- kernels: []", "name: x", "operators: 3"])
def test_a_malformed_list_is_an_error(text):
    with pytest.raises(PtecError, match="operator"):
        parse_operators(text)


def test_a_name_that_selects_nothing_is_pointed_out():
    with pytest.warns(PtecWarning, match="aten::add.Tensor"):
        parse_operators("aten::add.Tensor")


@pytest.mark.parametrize("contents", [None, b"\xff\xfe\x00", b"a b c!"])
def test_a_bad_file_is_named(tmp_path, contents):
    path = tmp_path / "ops.txt"
    if contents:
        path.write_bytes(contents)
    with pytest.raises(BadFileError, match="ops.txt"):
        read_operators(path)


def test_the_list_for_a_file_gives_a_target_with_its_kernels():
    called = ["aten::mul.out", "aten::sym_size.int", "aten::linear.out", "aten::mul.out", "llama::custom_sdpa.out"]
    assert operator_list(called) == "aten::linear.out,aten::mul.out,llama::custom_sdpa.out"
    options = f"-DEXECUTORCH_SELECT_OPS_LIST={operator_list(called)} -DEXECUTORCH_BUILD_KERNELS_OPTIMIZED=ON"
    target = Target(operators=parse_operators(options))
    assert all(map(target.kernel, called))
    assert Target().kernel("aten::add.out") and Target().for_functional("aten::add.Tensor")
    assert target.kernel("aten::add.out") is None
    assert target.for_functional("aten::add.Tensor") is None


def test_executorch_reads_our_list_and_we_read_what_it_makes_of_it(tmp_path):
    gen_oplist = pytest.importorskip("executorch.codegen.tools.gen_oplist")
    path = tmp_path / "selected_operators.yaml"
    gen_oplist.gen_oplist(path, root_ops=operator_list(BOTH))
    assert read_operators(path) == BOTH
