"""The models that are measured, each seeded, with the inputs to export it on and the largest that it takes."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import distribution
from importlib.util import module_from_spec, spec_from_file_location
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.export import Dim


@dataclass
class Case:
    model: nn.Module
    example: tuple[Tensor, ...]
    largest: tuple[Tensor, ...]
    dynamic_shapes: Any = None

    def __post_init__(self) -> None:
        self.model.eval().requires_grad_(False)


class Field(nn.Module):
    """Calls a transformers model, and returns one field of its output."""

    def __init__(self, inner: nn.Module, field: str, **options: Any) -> None:
        super().__init__()
        self.inner, self.field, self.options = inner, field, options

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        masks = {} if mask is None else {"attention_mask": mask}
        result: Tensor = getattr(self.inner(x, **masks, **self.options), self.field)
        return result


class _Cached(nn.Module):
    """transformers' wrapper reaches its cache through plain attributes, which must be pointed at the buffers."""

    def __init__(self, inner: Any) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        layers = self.inner.static_cache.layers
        saved = [(layer.keys, layer.values, layer.cumulative_length) for layer in layers]
        try:
            for index, layer in enumerate(layers):
                buffers = (f"{kind}_{index}" for kind in ("key_cache", "value_cache", "cumulative_length"))
                layer.keys, layer.values, layer.cumulative_length = (getattr(self.inner, name) for name in buffers)
            logits: Tensor = self.inner(input_ids=tokens, cache_position=positions)
            return logits
        finally:
            for layer, tensors in zip(layers, saved, strict=True):
                layer.keys, layer.values, layer.cumulative_length = tensors


def cached_language_model(inner: Any, length: int) -> nn.Module:
    from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

    inner.generation_config.use_cache = True
    inner.generation_config.cache_implementation = "static"
    return _Cached(TorchExportableModuleWithStaticCache(inner.eval(), batch_size=1, max_cache_len=length))


def conformer_class() -> Any:
    """Loaded by path, since PyPI's torchaudio cannot be imported beside a CPU build of torch."""
    path = str(distribution("torchaudio").locate_file("torchaudio/models/conformer.py"))
    spec = spec_from_file_location("torchaudio_conformer", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.Conformer


def _pretrained(kind: Any, name: str, **options: Any) -> Any:
    return kind.from_pretrained(name, dtype=torch.float32, **options)


def minilm(**options: Any) -> Case:
    inner = _pretrained(transformers.AutoModel, "sentence-transformers/all-MiniLM-L6-v2", **options)

    def inputs(batch: int, length: int) -> tuple[Tensor, Tensor]:
        kept = torch.linspace(length, (length + 1) // 2, batch).long()
        return torch.randint(inner.config.vocab_size, (batch, length)), (torch.arange(length) < kept[:, None]).long()

    dims = {0: Dim("batch", min=1, max=8), 1: Dim("tokens", min=1, max=256)}
    return Case(Field(inner, "last_hidden_state"), inputs(2, 64), inputs(8, 256), (dims, dims))


def conformer() -> Case:
    model = conformer_class()(80, num_heads=4, ffn_dim=256, num_layers=4, depthwise_conv_kernel_size=31)
    example, largest = ((torch.randn(2, n, 80), torch.tensor([n, 2 * n // 3])) for n in (100, 400))
    return Case(model, example, largest, ({1: Dim("frames", min=1, max=400)}, None))


def _static(inner: nn.Module, field: str, *shape: int) -> Case:
    inputs = (torch.randn(shape),)
    return Case(Field(inner, field), inputs, inputs)


def whisper_encoder() -> Case:
    encoder = _pretrained(transformers.WhisperModel, "openai/whisper-tiny").encoder
    return _static(encoder, "last_hidden_state", 1, 80, 3000)


def dinov2() -> Case:
    return _static(_pretrained(transformers.AutoModel, "facebook/dinov2-small"), "last_hidden_state", 1, 3, 224, 224)


def resnet50() -> Case:
    inner = _pretrained(transformers.ResNetForImageClassification, "microsoft/resnet-50")
    return _static(inner, "logits", 1, 3, 224, 224)


def mobilenet_v2() -> Case:
    inner = transformers.MobileNetV2ForImageClassification(transformers.MobileNetV2Config(num_labels=1000))
    for module in inner.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight)
        elif isinstance(module, nn.BatchNorm2d):
            nn.init.uniform_(module.weight, 0.5, 1.0)
            nn.init.uniform_(module.bias, 0.0, 1.0)
            module.momentum = 1.0
    with torch.no_grad():  # With momentum 1, one pass in training mode sets the running statistics.
        inner.train()(torch.randn(2, 3, 224, 224))
    example, largest = ((torch.randn(batch, 3, 224, 224),) for batch in (2, 4))
    return Case(Field(inner, "logits"), example, largest, ({0: Dim("batch", min=1, max=4)},))


def distilgpt2() -> Case:
    inner = _pretrained(transformers.AutoModelForCausalLM, "distilbert/distilgpt2")
    example, largest = ((torch.randint(inner.config.vocab_size, (1, n)),) for n in (32, 256))
    return Case(Field(inner, "logits", use_cache=False), example, largest, ({1: Dim("tokens", min=1, max=256)},))


def bilstm() -> Case:
    model = nn.LSTM(80, 256, num_layers=2, bidirectional=True, batch_first=True)
    dims = {0: Dim("batch", min=1, max=4), 1: Dim("frames", min=1, max=256)}
    return Case(model, (torch.randn(2, 32, 80),), (torch.randn(4, 256, 80),), (dims,))


def _seeded(build: Callable[..., Case]) -> Callable[..., Case]:
    def seeded(**options: Any) -> Case:
        torch.manual_seed(0)
        return build(**options)

    return seeded


CASES = {
    build.__name__: _seeded(build)
    for build in (minilm, conformer, whisper_encoder, dinov2, distilgpt2, resnet50, mobilenet_v2, bilstm)
}
