"""Arm's backends, which need the `arm` extra. TOSA's numbers come from Arm's reference model."""

import importlib.util
import sys
from importlib.metadata import distribution

import pytest
import torch
from torch import nn

import ptec
from ptec import exir
from tests.support import assert_same, instructions
from tests.vendors.emulation import Emulated

reference_model = pytest.importorskip("tosa_reference_model", reason="needs Arm's packages")


def by_reference_model(lowered, inputs):
    """It takes each tensor's axes as they lie in memory."""
    stored = [x.permute(x.dim_order()).numpy() for x in inputs]
    arrays, status = reference_model.run(lowered.processed_bytes, stored, verbosity="NONE")
    assert status == reference_model.GraphStatus.TOSA_VALID
    fakes = [node.meta["val"] for node in lowered.original_module.graph.output_node().args[0]]
    return [torch.from_numpy(x).reshape(fake.shape).to(fake.dtype) for x, fake in zip(arrays, fakes, strict=True)]


def tosa(profile):
    from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
    from executorch.backends.arm.tosa.partitioner import TOSAPartitioner

    return TOSAPartitioner(TosaCompileSpec(profile))


def conformer():
    """Loaded by path, since torchaudio's own libraries need not match torch."""
    path = distribution("torchaudio").locate_file("torchaudio/models/conformer.py")
    spec = importlib.util.spec_from_file_location("torchaudio_conformer", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.Conformer(8, num_heads=2, ffn_dim=8, num_layers=1, depthwise_conv_kernel_size=3).eval()


def test_conformer_through_tosa_matches_eager():
    torch.manual_seed(0)
    model, calls = conformer(), [(torch.randn(2, 6, 8), torch.tensor([6, shorter])) for shorter in (4, 1)]
    edge = exir.to_edge_transform_and_lower(ptec.export(model, calls[0]), partitioner=[tosa("TOSA-1.0+FP")])
    emulated = Emulated(edge, by_reference_model)
    assert {delegate.backend for delegate in emulated.method.delegates} == {"TOSABackend"}
    layers = {"aten::mm.out", "aten::convolution.out"}
    assert layers <= {*ptec.compile(model, calls[0], backend="portable").operators}
    assert not layers & {*ptec.Program(emulated.executable).operators}
    for call in calls:
        assert_same(emulated(*call), [x.detach() for x in model(*call)])


def test_quantized_cnn_through_ethos_u():
    pytest.importorskip("ethosu.vela", reason="needs Arm's packages")
    from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
    from executorch.backends.arm.quantizer import EthosUQuantizer, get_symmetric_quantization_config
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 5)).eval()
    x, spec = torch.randn(1, 3, 8, 8), EthosUCompileSpec("ethos-u55-128")
    quantizer = EthosUQuantizer(spec).set_global(get_symmetric_quantization_config())
    prepared = prepare_pt2e(torch.export.export(model, (x,)).module(), quantizer)
    prepared(x)
    quantized = convert_pt2e(prepared)

    edge = exir.to_edge_transform_and_lower(torch.export.export(quantized, (x,)), partitioner=[EthosUPartitioner(spec)])
    emulated = Emulated(edge)
    assert instructions(ptec.Program(emulated.executable)) == [
        "quantized_decomposed::quantize_per_tensor.out",
        "delegate",
        "quantized_decomposed::dequantize_per_tensor.out",
    ]
    [delegate] = emulated.method.delegates
    assert delegate.backend == "EthosUBackend"
    assert bytes(delegate.blob.read()).startswith(b"vela_bin_stream")
    assert b"ethos-u55-128" in dict(delegate.compile_specs)["compile_flags"]
    assert_same(emulated(x), [quantized(x).detach()])
