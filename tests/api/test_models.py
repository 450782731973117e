"""Small versions of real architectures, from the libraries that people take them from."""

import torch
import transformers
from torch.export import Dim

from benchmarks.models import Field, cached_language_model, conformer_class
from tests.support import check, instructions

batch, steps = Dim("batch", min=1, max=3), Dim("steps", min=1, max=20)
SMALL = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 50}
HEAVY_KERNELS = {"aten::mm.out", "aten::bmm.out", "aten::convolution.out"}


def check_delegated(model, *calls, dims):
    program = check(model.eval(), *calls, dims=dims, backends=["portable", "xnnpack"]).program
    assert not HEAVY_KERNELS & set(instructions(program))


def test_bert():
    model = Field(transformers.BertModel(transformers.BertConfig(**SMALL)), "last_hidden_state")
    sizes = ((2, 7), (3, 20), (1, 1))
    calls = [(torch.randint(50, size), (torch.rand(size) > 0.3).long()) for size in sizes]
    check_delegated(model, *calls, dims=[{0: batch, 1: steps}] * 2)


def test_conformer():
    model = conformer_class()(8, num_heads=2, ffn_dim=16, num_layers=1, depthwise_conv_kernel_size=5)
    calls = [(torch.randn(2, n, 8), torch.tensor([n, max(1, n // 2)])) for n in (7, 20, 1)]
    check_delegated(model, *calls, dims=[{1: steps}, None])


def test_qwen3_with_a_cache():
    inner = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**SMALL, num_key_value_heads=2, head_dim=8))
    calls = [(torch.randint(50, (1, n)), torch.arange(at, at + n)) for at, n in ((0, 5), (5, 1), (6, 20))]
    check_delegated(cached_language_model(inner, 32), *calls, dims=[{1: steps}, {0: steps}])
