"""The command line, run in this process."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch

from ptec.cli import options, terminal
from ptec.pte import reader, writer
from ptec.pte.model import KernelCall
from ptec.runtime.session import Session
from tests.cli.support import MLP, ptec, script  # noqa: F401
from tests.support import assert_same

# ruff: noqa: F811 (a fixture is named again by each test that uses it)

SUBTRACT = """
class Subtract(nn.Module):
    def forward(self, x, y):
        return x - 2 * y

model, x, y, n = Subtract(), torch.randn(3), torch.randn(3), Dim("n", max=6)
sizes = {"x": {0: n}, "y": {0: n}}
"""


def input_types(path):
    return {m.name: [str(m.values[i]) for i in m.inputs] for m in reader.read(path).methods}


def test_the_demo(ptec):
    source = f"{Path(__file__).parents[2] / 'examples' / 'demo.py'}:build"
    assert "Wrote demo.pte" in ptec("compile", source, "-o", "demo.pte").out
    assert "float32[8, 4]" in ptec("run", "demo.pte").out
    assert "in 4 calls\n" in ptec("check", "demo.pte", source).out
    assert "no faults" in ptec("verify", "demo.pte").out


@pytest.mark.parametrize(
    ("returned", "size"),
    [
        ("model, (x, y)", "[3]"),
        ("[model, [x, y], sizes]", "[6] (upper bound)"),
        ("model, x, {'y': y}", "[3]"),
        ("model, (x,), {'y': y}, sizes", "[6] (upper bound)"),
        ("model, {'x': x, 'y': y}, sizes", "[6] (upper bound)"),
        ("export(model, (x, y))", "[3]"),
        ("torch.export.save(export(model, (x, y)), 'm.pt2') or 'm.pt2'", "[3]"),
    ],
)
def test_what_a_function_may_return(ptec, returned, size):
    source = script(f"{SUBTRACT}\ndef build():\n    return {returned}")
    ptec("compile", source, "-o", "m.pte")
    assert input_types("m.pte") == {"forward": [f"float32{size}"] * 2}
    ptec("check", "m.pte", source)


def test_methods_and_constants_from_a_variable(ptec):
    source = script(f"{SUBTRACT}\nbuild = {{'a': (model, (x, y)), 'b': export(model, (x[:2], y[:2])), 'rate': 8000}}")
    ptec("compile", source, "-o", "m.pte")
    assert "output 0  8000" in ptec("run", "m.pte", "--method", "rate").out
    ptec("run", "m.pte", ok=False).assert_fails_with("no method 'forward'", "a, b, rate")


@pytest.mark.parametrize(
    ("body", "source", "words"),
    [
        ("def build(): return nn.ReLU()", "model.py:build", ["without example inputs"]),
        ("def build(): pass", "model.py:build", ["gives None", "(module, args)"]),
        ("def make(): pass", "model.py:build", ["no 'build'", "make"]),
        ("def make(): pass", "model.py", ["model.py:make"]),
        ("def build(): return 1 / 0", "model.py:build", ["model.py:5", "ZeroDivisionError"]),
        ("def build(size): pass", "model.py:build", ["TypeError", "size"]),
        ("def build(:", "model.py:build", ["SyntaxError", "line 5"]),
        ("raise SystemExit(0)", "model.py:build", ["SystemExit"]),
        ("", "other.py:build", ["other.py", "missing"]),
        ("", "other.pt2", ["other.pt2", "missing"]),
        ("", ".", ["a folder"]),
    ],
)
def test_bad_sources(ptec, body, source, words):
    script(body)
    ptec("compile", source, "-o", "m.pte", ok=False).assert_fails_with(*words)
    assert os.listdir() == ["model.py"]


def test_a_source_imports_its_neighbours_and_sees_no_arguments(ptec):
    os.mkdir("my modèles")
    script(MLP, "my modèles/neighbour.py")
    source = script(
        "import argparse; argparse.ArgumentParser().parse_args()\nfrom neighbour import build", "my modèles/é.py"
    )
    ptec("compile", source, "-o", "my modèles/à b.pte", "--weights", "my modèles/à b.ptd")
    ptec("check", "my modèles/à b.pte", source)


def test_bounds_for_an_exported_file(ptec):
    program = torch.export.export(torch.nn.Tanh(), (torch.ones(3),), dynamic_shapes=({0: torch.export.Dim("n")},))
    torch.export.save(program, "m.pt2")
    ptec("compile", "m.pt2", "-o", "m.pte", ok=False).assert_fails_with("--bound input:0=")
    ptec("compile", "m.pt2", "-o", "m.pte", "--bound", "input=5", ok=False).assert_fails_with("INPUT:AXIS=MAX")
    ptec("compile", "m.pt2", "-o", "m.pte", "--bound", "input:0=4..20")
    ptec("run", "m.pte", "-i", "3", ok=False).assert_fails_with("forward failed", "must be at least 4.\n")
    out = ptec("check", "m.pte", "m.pt2", "--bound", "input:0=4..20").out
    assert [line.split("[")[1].split("]")[0] for line in out.splitlines()[:-1]] == ["4", "20", "12"]


def test_no_output_replaces_an_input_or_another_output(ptec):
    source = script(MLP)
    os.symlink("model.py", "link")
    ptec("compile", source, "-o", "m.pte")
    before = {name: Path(name).read_bytes() for name in os.listdir()}
    for arguments in [
        ("compile", source, "-o", "link"),
        ("compile", source, "-o", "new.pte", "--report", "./new.pte"),
        ("compile", source, "-o", "new.pte", "--weights", "model.py"),
        ("compile", "other.pt2", "-o", "model.py"),
        ("inspect", "m.pte", "--html", "m.pte"),
        ("run", "m.pte", "-i", "x.npy", "-o", "x.npy"),
    ]:
        ptec(*arguments, ok=False).assert_fails_with("would overwrite")
    ptec("compile", source, "-o", "nowhere/m.pte", ok=False).assert_fails_with("folder does not exist")
    assert {name: Path(name).read_bytes() for name in os.listdir()} == before


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_leaves_no_side_files(ptec):
    ptec("compile", script(MLP), "-o", "/dev/full", "--report", "r.html", ok=False).assert_fails_with("no space left")
    assert os.listdir() == ["model.py"]


def test_compile_options_reach_the_file(ptec):
    source = script(MLP)
    flags = ["--backend", "portable", "--no-guards", "--alignment", "64", "--unplanned", "inputs,outputs"]
    ptec("compile", source, "-o", "m.pte", *flags, "--write-operators", "ops.txt", "--report", "r.html")
    (method,) = reader.read("m.pte").methods
    assert not method.delegates
    assert [method.values[index].allocation for index in method.inputs + method.outputs] == [None, None]
    assert all(value.allocation.offset % 64 == 0 for value in method.values if getattr(value, "allocation", None))
    assert "gelu" not in Path("ops.txt").read_text()
    assert "<html" in Path("r.html").read_text(encoding="utf-8")
    ptec("check", "m.pte", source)
    ptec("compile", source, "-o", "same.pte", *flags, "--operators", "ops.txt")
    ptec("verify", "same.pte", "--operators", "ops.txt")
    Path("few.txt").write_text("aten::sin.out")
    assert ptec("verify", "m.pte", "--operators", "few.txt", ok=False).code == 1
    assert ptec("compile", source, "-o", "m.pte", *flags, "--operators", "few.txt", ok=False).code == 2
    assert "100 bytes" in ptec("compile", source, "-o", "m.pte", "--memory-budget", "0.1kB", ok=False).err
    ptec("compile", source, "-o", "m.pte", "--runtime", "0.9", ok=False).assert_fails_with("0.9")
    ptec("compile", source, "-o", "m.pte", "--max-length", "9", ok=False).assert_fails_with("hf:")


def test_sizes_in_bytes():
    assert options.parse_bytes("25,372") == 25372
    assert [options.parse_bytes(text) for text in ("12", "256KiB", "1.5 MB", "1gib")] == [12, 2**18, 1_500_000, 2**30]


def test_a_warning_is_one_line(ptec):
    err = ptec("compile", script(MLP.replace(".eval()", "")), "-o", "m.pte").err
    assert err.startswith("warning: The model is in training mode")
    assert err.count("\n") == 1


def test_inputs_and_outputs_in_each_format(ptec):
    ptec("compile", script(f"{SUBTRACT}\nbuild = model, (x, y), sizes"), "-o", "m.pte")
    x, y = torch.randn(2, 5)
    np.save("x.npy", x), np.save("y.npy", y), np.savez("both.npz", y=y, x=x), torch.save({"y": y, "x": x}, "both.pt")
    ptec("run", "m.pte", "-i", "x.npy", "-i", "y.npy", "-o", "out.pt")
    ptec("run", "m.pte", "-i", "both.npz", "-o", "out.npy")
    ptec("run", "m.pte", "-i", "both.pt", "-o", "out.npz")
    arrays = np.load("out.npy"), np.load("out.npz")["arr_0"]
    assert_same([*torch.load("out.pt"), *map(torch.from_numpy, arrays)], [x - 2 * y] * 3)


def test_bad_inputs(ptec):
    ptec("compile", script(f"{SUBTRACT}\nbuild = model, (x, y), sizes"), "-o", "m.pte")
    np.save("double.npy", np.ones(3))
    torch.save(torch.nn.ReLU(), "module.pt")
    np.savez("labelled.npz", x=np.ones(3), label="cat")
    Path("short.npy").write_bytes(Path("double.npy").read_bytes()[:-8])
    for arguments, words in [
        (["-i", "labelled.npz"], "label holds str"),
        (["-i", "short.npy"], "cut short"),
        (["-i", "3"], "takes 2 tensors"),
        (["-i", "3", "-i", "4"], "y.shape[0] must be"),
        (["-i", "3", "-i", "99999999999999"], "float32[6] (upper bound)"),
        (["-i", "3", "-i", "3x1"], "[3, 1]"),
        (["-i", "double.npy", "-i", "3"], "is float64[3]"),
        (["-i", "module.pt"], "only tensors"),
        (["-i", "none.npy"], "missing"),
        (["-o", "out.txt"], ".npz"),
        (["--chat"], "needs --prompt"),
        (["--source", "model.py:build"], "needs --profile"),
        (["--prompt", "Hi", "-i", "3"], "does not go with --prompt"),
    ]:
        ptec("run", "m.pte", *arguments, ok=False).assert_fails_with(words)


def test_made_up_inputs_suit_indices_and_literals(ptec):
    body = """
    class Lookup(nn.Module):
        def forward(self, table, index, scale):
            return nn.functional.embedding(index, table) * scale
    build = Lookup(), (torch.randn(1, 4), torch.zeros(2, dtype=torch.long), 3)
    """
    ptec("compile", script(body), "-o", "m.pte")
    assert "forward(float32[1, 4], int64[2], 3)" in ptec("run", "m.pte").out
    torch.save([torch.ones(1, 4), torch.tensor([0, 7])], "in.pt")
    ptec("run", "m.pte", "-i", "in.pt", ok=False).assert_fails_with("aten::embedding.out", "7")


def test_made_up_integers_can_be_lengths(ptec):
    body = """
    class Full(nn.Module):
        def forward(self, x, lengths):
            torch._check(lengths.max().item() == x.shape[1])
            return x.sum(1) / lengths
    build = Full(), (torch.randn(2, 4), torch.tensor([4, 2])), ({1: Dim("n", max=9)}, None)
    """
    ptec("compile", script(body), "-o", "m.pte")
    assert "float32[2, 7]" in ptec("run", "m.pte", "-i", "2x7", "-i", "2").out


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_inputs_get_the_layout_of_the_file(ptec, layout):
    body = f"""
    class Double(nn.Module):
        def forward(self, x):
            return x.mul_(2).flatten(1) + 1
    build = Double(), (torch.randn(2, 3, 4, 5).contiguous(memory_format={layout}),)
    """
    ptec("compile", script(body), "-o", "m.pte")
    session, x = Session("m.pte"), torch.randn(2, 3, 4, 5)
    for given in (x.clone(), x.contiguous(memory_format=torch.channels_last), x.mT.contiguous().mT):
        assert_same([*session.call("forward", [given]), given], [2 * x.flatten(1) + 1, 2 * x])


def test_separate_weights(ptec):
    source = script(MLP)
    ptec("compile", source, "-o", "m.pte", "--weights", "w.ptd")
    ptec("run", "m.pte", ok=False).assert_fails_with("m.ptd", "missing", "--weights")
    ptec("check", "m.pte", source, "--weights", "w.ptd")
    ptec("compile", script(MLP.replace("8", "7")), "-o", "other.pte", "--weights", "m.ptd")
    ptec("run", "m.pte", ok=False).assert_fails_with("m.ptd", "another program")
    for size in (20, os.path.getsize("w.ptd") - 1):
        Path("m.ptd").write_bytes(Path("w.ptd").read_bytes()[:size])
        ptec("run", "m.pte", ok=False).assert_fails_with("m.ptd", "cut short")


def test_a_kernel_that_is_not_installed(ptec):
    ptec("compile", script(MLP), "-o", "m.pte")
    executable = reader.from_bytes(Path("m.pte").read_bytes())
    executable.methods[0].instructions.append(KernelCall("mine::special.out", ()))
    with open("m.pte", "wb") as file:
        writer.write(executable, file)
    ptec("run", "m.pte", ok=False).assert_fails_with("lacks mine::special.out")
    assert "for the app to register: mine::special.out" in ptec("verify", "m.pte").out


def test_inspect(ptec):
    ptec("compile", script(MLP), "-o", "m.pte")
    assert "float32[9, 4] (upper bound)" in ptec("inspect", "m.pte").out
    assert json.loads(ptec("inspect", "m.pte", "--json", "--html", "r.html").out)["size"] == os.path.getsize("m.pte")
    assert "m.pte" in Path("r.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("command", [["inspect"], ["verify"], ["run"], ["check", "model.py:build"]])
def test_a_foreign_file(ptec, command):
    Path("m.pte").write_text("version https://git-lfs.github.com/spec/v1\n")
    ptec(command[0], "m.pte", *command[1:], ok=False).assert_fails_with("m.pte", "Git LFS")


def test_names_stay_text(ptec):
    name = "[bold]a[/nothing]\x1b[2J"
    source = script(f"{SUBTRACT}\nbuild = {{{name!r}: (model, (x, y))}}")
    commands = ("compile", source, "-o", "m.pte"), ("inspect", "m.pte"), ("run", "m.pte"), ("check", "m.pte", source)
    for command in commands:
        assert "[bold]a[/nothing]\\x1b[2J" in ptec(*command).out
    assert "\x1b" not in ptec("run", "m.pte", "--method", "\x1b", ok=False).err


def test_a_bug_is_one_line(ptec, monkeypatch):
    monkeypatch.setattr(reader, "read", lambda _path: {}["key"])
    ended = ptec("inspect", "m.pte", ok=False)
    assert (ended.code, ended.err.count("\n")) == (3, 1)
    assert "bug in ptec (KeyError" in ended.err
    monkeypatch.setenv("PTEC_TRACEBACK", "1")
    assert "Traceback" in ptec("inspect", "m.pte", ok=False).err


def test_generated_text_keeps_all_but_terminal_controls():
    assert terminal.safe("é\xa0👩\u200d💻\t\n\x1b[0m\r\x9b") == "é\xa0👩\u200d💻\t\n\\x1b[0m\\r\\x9b"
