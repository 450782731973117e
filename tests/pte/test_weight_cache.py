"""Files that XNNPACK's weight cache would get wrong are not written, and `ptec verify` finds those that were."""

import io
from dataclasses import replace

import pytest
import torch
from torch import nn

from ptec import compile, load, report
from ptec.analysis.verify import verify
from ptec.backends.xnnpack import blob, schema
from ptec.flatbuffer import parse
from ptec.pte import external, reader, writer
from ptec.runtime.session import Session
from tests import arm
from tests.cli.support import ptec  # noqa: F401
from tests.quantization.support import frozen
from tests.support import Loaded, OnWheel, assert_same, compiled, exported
from tests.weight_cache import sharing_bytes


class Both(nn.Module):
    def __init__(self, first, second):
        super().__init__()
        self.first, self.second = first, second

    def forward(self, x):
        return self.first(x), self.second(x)


def tied(first, second):
    second.weight.data = first.weight.data.view_as(second.weight)
    second.bias = first.bias
    return Both(first, second).requires_grad_(False)


def depthwise_windows():
    first, second = (nn.Conv2d(3, 3, size, groups=3, bias=False) for size in ((2, 3), (3, 2)))
    return tied(first, second), torch.randn(1, 3, 8, 8)


def transposed_strides():
    return tied(nn.ConvTranspose2d(4, 4, 4, 2), nn.ConvTranspose2d(4, 4, 4, 4)), torch.randn(1, 4, 6, 6)


def equal_codes():
    """Its layers differ only in their scales, once quantized."""
    model = tied(nn.Linear(32, 32), nn.Linear(32, 32))
    model.second.weight.data = 2 * model.first.weight.data
    return model, torch.randn(2, 32)


def kinds(path):
    return {finding.kind for finding in verify(reader.read(path))}


@pytest.mark.parametrize("make", [depthwise_windows, transposed_strides, equal_codes])
def test_layers_with_equal_bytes_keep_their_own_weights(make, tmp_path):
    torch.manual_seed(0)
    model, x = make()
    quantize, tolerance = ("int8", 0.05) if make is equal_codes else (None, 1e-4)
    program = compiled(exported(model, [x]), quantize=quantize)
    assert_same(Loaded(program)(x), model(x), tolerance)
    with sharing_bytes():
        program.save(tmp_path / "old.pte")
    assert kinds(tmp_path / "old.pte") == {"cache"}


def test_the_tests_have_the_cache_on():
    model, x = equal_codes()
    program = compiled(exported(model, [x]), quantize="int8")
    with sharing_bytes():
        first, second = OnWheel(program.to_bytes()).run("forward", [x])
    assert first.equal(second)
    assert not torch.allclose(*model(x))


def test_equal_biases_are_no_fault(tmp_path):
    model, x = Both(nn.Conv2d(2, 4, 1), nn.Conv2d(2, 4, 3)), torch.randn(1, 2, 5, 5)
    model.second.bias = model.first.bias
    with sharing_bytes():
        compiled(exported(model, [x])).save(tmp_path / "m.pte")
    program = load(tmp_path / "m.pte")
    assert len({data.offset for data in program._executable.named_data.values()}) == 3
    assert kinds(tmp_path / "m.pte") == set()
    assert_same(Loaded(program)(x), [y.detach() for y in model(x)])


def test_verify_looks_in_the_weights_file(ptec):  # noqa: F811
    model, x = transposed_strides()
    program = compiled(exported(model, [x]))
    program.save("new.pte", weights="new.ptd")
    with sharing_bytes():
        program.save("old.pte", weights="old.ptd")
        program.save("far.pte", weights="other.ptd")
    for arguments in (["new.pte"], ["new.ptd"], ["old.pte", "--weights", "new.ptd"]):
        assert "no faults" in ptec("verify", *arguments).out
    for arguments in (["old.pte"], ["old.ptd"], ["far.pte", "--weights", "other.ptd"]):
        ended = ptec("verify", *arguments, ok=False)
        assert ended.code == 1
        assert "again" in ended.out
    assert "Not checked: the weights in its .ptd file" in ptec("verify", "far.pte").out
    with open("new.ptd", "r+b") as file:
        file.truncate(100)
    ptec("verify", "new.ptd", ok=False).assert_fails_with("new.ptd", "cut short")


class TiedEmbedding(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(2048, 64)
        self.hidden = nn.Linear(64, 64)
        self.shift = nn.Embedding(2048, 1)

    def forward(self, tokens):
        return nn.functional.linear(self.hidden(self.table(tokens) + self.shift(tokens)), self.table.weight)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_tied_embedding_is_stored_once(dtype):
    model, tokens = frozen(TiedEmbedding).to(dtype), torch.tensor([5, 2047, 0])
    program = compiled(exported(model, [tokens]))
    assert_same(Loaded(program)(tokens), [model(tokens)], 1e-4 if dtype is torch.float32 else 4e-3)
    contents = program.to_bytes()
    assert len(contents) < 1.15 * model.table.weight.nbytes
    for executable in (program._executable, reader.from_bytes(contents)):
        described = report.describe(executable)
        assert sum(described["contents"].values()) == described["size"] == len(contents)


def half_layers():
    layers = nn.Conv2d(8, 8, 3), nn.Conv2d(8, 8, 3, groups=8), nn.Flatten(), nn.Linear(32, 512)
    return frozen(nn.Sequential, *layers).half(), torch.randn(2, 8, 6, 6).half()


def test_half_weights_in_a_file_of_their_own(tmp_path):
    model, x = half_layers()
    compiled(exported(model, [x])).save(tmp_path / "m.pte", weights=tmp_path / "m.ptd")
    assert (tmp_path / "m.pte").stat().st_size < model[3].weight.nbytes / 4
    assert verify(reader.read(tmp_path / "m.pte"), weights=external.read(tmp_path / "m.ptd")) == []
    assert_same(Session(tmp_path / "m.pte").call("forward", [x]), [model(x)], 4e-3)


def test_half_weights_that_methods_share_are_stored_once():
    model = frozen(nn.Linear, 256, 256).half()
    inputs = {f"rows{rows}": torch.randn(rows, 256).half() for rows in (1, 2, 3, 4)}
    method = Loaded(compiled({name: exported(model, [x]) for name, x in inputs.items()}))
    for name, x in inputs.items():
        assert_same(method.run(name, x), [model(x)], 4e-3)
    assert len(method.program.to_bytes()) < 2.1 * model.weight.nbytes


def with_named_halves(program):
    """The contents of a file whose first delegate looks its float16 weights up by name."""
    executable = program._executable
    [delegate] = executable.methods[0].delegates
    graph, inline = (parse(schema.GRAPH, data.head(data.size)[32:]) for data in (delegate.blob, delegate.inline))
    graph["values"] = inline["values"]
    method = replace(executable.methods[0], delegates=[replace(delegate, blob=blob._encoded(graph), inline=None)])
    writer.write(replace(executable, methods=[method]), file := io.BytesIO())
    return file.getvalue()


def test_verify_finds_float16_weights_that_go_through_the_cache():
    program = compiled(exported(frozen(nn.Linear, 8, 8).half(), [torch.randn(2, 8).half()]))
    [finding] = verify(reader.from_bytes(with_named_halves(program)))
    assert finding.kind == "cache"
    assert "Cortex-A53" in finding.message


@arm.needs_emulator
@pytest.mark.parametrize("loader", ["file", "mmap", "buffer"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_weights_load_on_a_core_without_float16(dtype, loader):
    for model, x in half_layers(), (frozen(TiedEmbedding), torch.tensor([5, 2047, 0])):
        model, x = model.to(dtype), x.to(dtype) if x.is_floating_point() else x
        loaded = arm.OnArm(compiled(exported(model, [x])).to_bytes(), "cortex-a53", loader)
        assert_same(loaded.run("forward", [x]), [model(x)], 4 * torch.finfo(dtype).eps)


def tied_but_for_the_bias():
    torch.manual_seed(0)
    model = Both(nn.Linear(64, 64), nn.Linear(64, 64)).requires_grad_(False)
    model.second.weight = model.first.weight
    model.second.bias += 1
    return model, torch.randn(3, 64)


def test_quantized_layers_with_one_weight_keep_their_biases():
    model, x = tied_but_for_the_bias()
    assert_same(Loaded(compiled(exported(model, [x]), quantize="int8"))(x), model(x), 0.02)
    apart = [Loaded(compiled(exported(layer, [x]), quantize="int8")) for layer in (model.first, model.second)]
    assert_same([method(x)[0] for method in apart], model(x), 0.02)


def test_verify_finds_a_quantized_weight_with_two_biases(monkeypatch):
    name = blob.Blob._name
    monkeypatch.setattr(blob.Blob, "_name", lambda self, weight, use: name(self, weight, use[:7]))
    model, x = tied_but_for_the_bias()
    [finding] = compile(model.eval(), (x,), quantize="int8").verify()
    assert "with another bias" in str(finding)
