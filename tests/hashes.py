"""Prints a hash of the file of each of a fixed set of models. A refactoring must leave the output as it was.

python -m tests.hashes > before.txt
"""

import contextlib
import hashlib
import tempfile
import warnings
from functools import partial
from pathlib import Path

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from torch import nn
from torch.export import Dim
from torch.nn import functional

import ptec
from ptec import exir
from ptec.cli.entry import execute
from tests.fuzz.growing import generate
from tests.hf import models
from tests.quantization.test_models import IMAGES, Vision, by_pt2e
from tests.support import BACKENDS, cloned, exported

_SEEDS = 300


def _attention(q):
    hidden = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool).triu(1)
    written_out = (q @ q.mT).masked_fill(hidden, -1e9).softmax(-1) @ q
    return written_out, functional.scaled_dot_product_attention(q, q, q, is_causal=True)


def _programs():
    """The larger bounds take the tiled paths."""
    sequences = torch.randn(2, 5, 64)
    for most in (32, 400, 4096):
        length = Dim("length", min=1, max=most)
        encoder = nn.TransformerEncoderLayer(64, 4, 256, batch_first=True)
        yield f"encoder-{most}", exported(encoder, [sequences], [{1: length}])
        yield f"attention-{most}", exported(_attention, [torch.randn(1, 4, 5, 8)], [{2: length}])
    yield "lstm", exported(nn.LSTM(64, 32, bidirectional=True), [sequences], [{0: Dim("steps", max=9)}])
    yield "vision", exported(Vision(), [torch.randn(2, 3, 12, 12)], IMAGES)


def _language_model(*flags):
    with tempfile.TemporaryDirectory() as folder:
        models.saved(folder, "LlamaForCausalLM", **models.DECODER)
        with contextlib.redirect_stdout(None):
            execute(["compile", f"hf:{folder}", "-o", f"{folder}/model.pte", *flags])
        return Path(folder, "model.pte").read_bytes()


def _compiled(program, **options):
    return ptec.compile(program, **options).to_bytes()


def _through_exir(program):
    return exir.to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()]).to_executorch().buffer


def _fuzzed(seed):
    graph = generate(seed)
    program = ptec.export(graph.module(), cloned(graph.calls[0]), dynamic_shapes=graph.dynamic_shapes())
    return b"".join(_compiled(program, backend=backend) for backend in BACKENDS)


def _files():
    torch.manual_seed(0)
    for name, program in _programs():
        yield f"{name} exir", partial(_through_exir, program)
        for backend in BACKENDS:
            for recipe in (None, "int8", "8da4w"):
                yield f"{name} {backend} {recipe}", partial(_compiled, program, backend=backend, quantize=recipe)
    for dynamic in (False, True):
        options = {"is_per_channel": True, "is_dynamic": dynamic}
        _, program = by_pt2e(Vision().eval(), [torch.randn(2, 3, 12, 12)], IMAGES, **options)
        for backend in BACKENDS:
            yield f"pt2e {dynamic=} {backend}", partial(_compiled, program, backend=backend)
    yield "language", _language_model
    yield "language 8da4w", partial(_language_model, "--quantize", "8da4w")
    for seed in range(_SEEDS):
        yield f"seed {seed}", partial(_fuzzed, seed)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for label, make in _files():
        try:
            print(hashlib.sha256(make()).hexdigest()[:16], label, flush=True)
        except ptec.PtecError:
            print(f"{'refused':16}", label, flush=True)
