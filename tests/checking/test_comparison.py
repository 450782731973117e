"""`ptec check` passes right files, fails wrong ones, and says where they go wrong."""

import re

import pytest
import torch

from ptec.checking.difference import difference
from ptec.frontend.importer.calls import Importer
from tests.cli.support import MLP, ptec, script  # noqa: F401

# ruff: noqa: F811 (a fixture is named again by each test that uses it)


def model(forward, example, sizes="None", init="pass", name="model.py"):
    """`forward` is the method's text after `self, `. Its body starts on line 10."""
    lines = ["class M(nn.Module):", " def __init__(self):", "  super().__init__()", f"  {init}"]
    lines += [f" def forward(self, {forward}", "n, m = Dim('n', max=12), Dim('m', min=3, max=7)"]
    return script("\n".join([*lines, f"def build(): return M().eval(), ({example},), {sizes}"]), name)


def checked(ptec, source, *flags, against=None):
    ptec("compile", source, "-o", "m.pte", *flags)
    return ptec("check", "m.pte", against or source, ok=False)


def calls(ended):
    """The shapes of each call that agrees."""
    assert ended.code == 0, ended
    lines = [line for line in ended.out.splitlines() if line.startswith("ok")]
    return [" ".join(re.findall(r"\[.*?\]", line)) for line in lines]


def test_shared_and_derived_sizes(ptec):
    source = model("x, y, z): return x.sum(1) + y[::2] + z[1:]", "torch.randn(4, 5), torch.randn(8), torch.randn(5)",
                   "({0: n, 1: m}, {0: 2 * n}, {0: n + 1})")  # fmt: skip
    assert calls(checked(ptec, source)) == ["[1, 3] [2] [2]", "[12, 7] [24] [13]", "[7, 4] [14] [8]", "[4, 5] [8] [5]"]


def test_sizes_keep_to_what_export_assumed(ptec):
    source = model("x): return x.view(-1, 4) * 2", "torch.randn(16)", "({0: Dim.AUTO},)")
    sizes = [int(shape[1:-1]) for shape in calls(checked(ptec, source, "--bound", "x:0=50", "--no-guards"))]
    assert (sizes[0] <= 8, sizes[1], len(sizes)) == (True, 48, 4)


def test_sizes_too_small_for_the_model_are_passed_over(ptec):
    source = model("x): return self.conv(x)", "torch.randn(1, 2, 9)", "({2: Dim('t', min=5, max=12)},)",
                   "self.conv = nn.Conv1d(2, 2, 4)")  # fmt: skip
    assert calls(checked(ptec, source))[0] == "[1, 2, 5]"


def test_integers_stay_valid(ptec):
    forward = """x, tokens, index, lengths):
  longest = lengths.max().item()
  torch._check(longest == x.shape[0])
  return x[index].sum() + self.table(tokens - 100) * lengths.sum()"""
    example = "torch.randn(6), torch.tensor([100, 104, 102]), torch.tensor([5, 0, 3]), torch.tensor([2, 6])"
    source = model(forward, example, "({0: n}, {0: m}, None, None)", "self.table = nn.Embedding(5, 2)")
    assert [shapes.split()[0] for shapes in calls(checked(ptec, source))] == ["[1]", "[12]", "[7]", "[6]"]


STATE = """
class Accumulate(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(3))
        self.scale = nn.Parameter(torch.randn(3))
    def forward(self, x):
        self.total += x.sum(0) * self.scale * {step}
        return x + 1

class Read(Accumulate):
    def forward(self):
        return self.total * 2

def build():
    add = Accumulate().eval(), (torch.randn(2, 3),), ({{0: Dim("n", max=5)}},)
    return {{"add": add, "read": export(Read().eval(), ())}}
"""


def test_state_is_followed_across_methods(ptec):
    source = script(STATE.format(step=1))
    assert len(calls(checked(ptec, source))) == 8
    ended = ptec("check", "m.pte", script(STATE.format(step=2), "other.py"), ok=False)
    assert ended.code == 1
    assert re.match(r"ok .* add.*\nDIFFERS .* read", ended.out)
    assert len(calls(checked(ptec, source, "--weights", "m.ptd"))) == 8


def test_unplanned_state_is_refused(ptec):
    checked(ptec, script(STATE.format(step=1)), "--unplanned", "buffers").assert_fails_with("total", "--unplanned")


def test_methods_may_bound_one_name_differently(ptec):
    body = """
    def build():
        layer = nn.Linear(2, 2).eval()
        return {"few": (layer, torch.randn(2, 2)), "many": (layer, torch.randn(5, 2), ({0: Dim("n", min=4, max=9)},))}
    """
    other = script(body.replace("def build():", "def build(_=torch.manual_seed(1)):"), "other.py")
    assert "made from another model" in checked(ptec, script(body), against=other).out
    ptec("check", "m.pte", other, "--bound", "y:0=3", ok=False).assert_fails_with("'y'", "input")


def test_a_written_input_is_compared(ptec):
    other = model("x): x.add_(2); return x * 0", "torch.randn(3)", name="other.py")
    ended = checked(ptec, model("x): x.add_(1); return x * 0", "torch.randn(3)"), against=other)
    assert ended.code == 1
    assert "after the call, input 0 differs" in ended.out


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("def build():", "def build():\n    torch.manual_seed(1)", "made from another model"),
        ("Linear(8, 3)", "Linear(8, 2)", "is float32[1, 3], but float32[1, 2] in eager"),
        ("4", "5", "must be float32[9, 4]"),
        ("return model, (torch.randn(2, 4),),", "return {'f': (model, torch.randn(2, 4))} #", "lacks this method"),
    ],
)
def test_another_model_fails(ptec, old, new, words):
    ended = checked(ptec, script(MLP), against=script(MLP.replace(old, new), "other.py"))
    assert ended.code == 1
    assert words in ended.out


def test_a_static_file_fails_for_a_dynamic_source(ptec):
    ended = checked(ptec, model("x): return x + 1", "torch.randn(3)", name="static.py"),
                    against=model("x): return x + 1", "torch.randn(3)", "({0: n},)"))  # fmt: skip
    assert ended.code == 1


def test_nothing_compared_is_no_success(ptec):
    ended = checked(ptec, model("x): return (-1 - x * x).log()", "torch.randn(3)"))
    ended.assert_fails_with("Nothing was compared")
    assert "every result is NaN" in ended.out


def test_an_example_of_zeros_is_varied(ptec):
    other = model("x): return x.sin()", "torch.zeros(8)", name="other.py")
    assert checked(ptec, model("x): return x.tanh()", "torch.zeros(8)"), against=other).code == 1


def test_drawn_floats_have_no_ties_and_keep_their_range(ptec):
    source = model("x): return x.sort(descending=True), x.logit()", "torch.rand(4)", "({0: Dim('n', max=60)},)")
    assert len(calls(checked(ptec, source))) == 4


def test_a_fault_of_export_is_named(ptec):
    forward = "x):\n  self.calls.append(1)\n  return x + (1 if torch.compiler.is_exporting() else 2)"
    assert (
        "exported graph already differs" in checked(ptec, model(forward, "torch.randn(3)", init="self.calls = []")).out
    )


def miscompile(monkeypatch, replace):
    """Plants a fault in the compiler: `replace(op, args)` gives the call to lower in place of each one."""
    lower = Importer.lower
    monkeypatch.setattr(Importer, "lower", lambda self, op, args, *rest: lower(self, *replace(op, args), *rest))


def test_the_first_wrong_node_is_found(ptec, monkeypatch):
    aten = torch.ops.aten
    miscompile(monkeypatch, lambda op, args: (aten.sigmoid.default if op is aten.tanh.default else op, args))
    forward = "x):\n  y = self.first(x)\n  y.mul_(2)\n  y = y.tanh()\n  y.add_(1)\n  return y.sin()"
    ended = checked(ptec, model(forward, "torch.randn(2, 4)", "({0: n},)", "self.first = nn.Linear(4, 4)"))
    assert ended.code == 1
    assert "departs from eager is aten.tanh at model.py:12 (y = y.tanh())" in ended.out


def test_a_fault_that_showing_nodes_hides_is_found(ptec, monkeypatch):
    def faulty_fusion(op, args):
        is_fused = op is torch.ops.aten.cos.default and not args[0].users
        return torch.ops.aten.sin.default if is_fused else op, args

    miscompile(monkeypatch, faulty_fusion)
    forward = "x):\n  y = x + 1\n  y = y.exp()\n  y = y.cos()\n  y = y * 3\n  return y - 1"
    assert "is aten.cos at model.py:12" in checked(ptec, model(forward, "torch.randn(4)")).out


@pytest.mark.parametrize(
    ("got", "want", "agrees"),
    [
        ([100.005, 1.005], [100.0, 1.0], True),
        ([100.0, 1.02], [100.0, 1.0], False),
        ([2e-4], [1e-4], False),
        ([torch.nan, -torch.inf], [torch.nan, -torch.inf], True),
        ([torch.nan], [1.0], False),
        ([1.0], [torch.nan], False),
        ([3e38], [torch.inf], False),
        ([-3e38, 2.0], [-3e38, 1.0], False),
        ([10**9 + 1], [10**9], False),
        ([1], [1.0], False),
        ([True], [False], False),
    ],
)
def test_what_counts_as_a_difference(got, want, agrees):
    assert (not difference(torch.tensor(got), torch.tensor(want), None).problem) == agrees


def test_the_tolerance_can_be_set(ptec):
    other = model("x): return x * 1.001", "torch.randn(8)", name="other.py")
    assert checked(ptec, model("x): return x * 1.0", "torch.randn(8)"), against=other).code == 1
    ptec("check", "m.pte", other, "--tolerance", "0.002")


def test_a_quantized_file_is_held_to_a_stated_tolerance(ptec):
    source = script(MLP.replace("8", "64"))
    ended = checked(ptec, source, "--quantize", "int8")
    assert (ended.code, "Repeat any --quantize" in ended.out) == (1, True)
    assert "the reference is the float model" in ptec("check", "m.pte", source, "--quantize", "int8").out
    assert ptec("check", "m.pte", source, "--tolerance", "nan", ok=False).code == 2


def test_eager_shares_the_state_that_the_file_shares(ptec):
    body = """
    class Total(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(2))

        def forward(self, x):
            return self.total.add_(x) * 1

    model, x = Total(), (torch.ones(2),)
    build = {"first": (model, x), "wrapped": (nn.Sequential(model), x), "unrelated": (Total(), x)}
    """
    ptec("compile", script(body), "-o", "m.pte")
    assert "m.pte matches" in ptec("check", "m.pte", "model.py:build").out
