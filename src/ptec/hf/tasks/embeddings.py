"""One vector for each text, by the steps that a model of sentence-transformers lists in its modules.json."""

import posixpath
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ptec.api.model import Model
from ptec.errors import BadFileError
from ptec.hf import hub, metadata
from ptec.hf.tasks import text
from ptec.hf.tasks.encoder import Encoder
from ptec.hf.tasks.task import Options, Task, length_of, refusal


def _mean(hidden: Tensor, weights: Tensor, power: float = 1) -> Tensor:
    weights = weights[:, None].to(hidden.dtype)
    total = weights.sum(2).clamp(min=1e-9)
    return (weights @ hidden)[:, 0] / (total if power == 1 else total**power)


# From the tokens' states and the mask. A model that has several joins them, in this order unless it gives a list.
_POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda hidden, mask: hidden[torch.arange(hidden.shape[0]), mask.argmax(1)],
    "max": lambda hidden, mask: hidden.masked_fill(mask[..., None] == 0, -1e9).amax(1),
    "mean": _mean,
    "mean_sqrt_len_tokens": lambda hidden, mask: _mean(hidden, mask, 0.5),
    "weightedmean": lambda hidden, mask: _mean(hidden, mask * torch.arange(1, mask.shape[1] + 1)),
    "lasttoken": text.at_last,
}
_FLAG_ENDINGS = ("", "_token", "_tokens")
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "Sigmoid", "SiLU")


class _Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return nn.functional.normalize(vectors, dim=-1)


class _Embedder(Encoder):
    def __init__(self, model: Any, poolings: list[str], steps: list[nn.Module]) -> None:
        super().__init__(model)
        self.poolings, self.steps = poolings, nn.Sequential(*steps)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> list[Tensor]:
        [hidden] = self.run(input_ids=input_ids, attention_mask=attention_mask)
        return [self.steps(torch.cat([_POOLINGS[name](hidden, attention_mask) for name in self.poolings], 1))]


def _poolings(name: str, settings: dict[str, Any]) -> list[str]:
    flagged = [mode for mode in _POOLINGS if any(settings.get(f"pooling_mode_{mode}{end}") for end in _FLAG_ENDINGS)]
    named = settings.get("pooling_mode") or flagged
    modes = [named] if isinstance(named, str) else list(named)
    if not modes or not set(modes) <= _POOLINGS.keys():
        raise refusal(name, f"pools its tokens in an unknown way ({', '.join(map(str, modes)) or 'none is named'})")
    return modes


def _with_weights(checkpoint: hub.Checkpoint, folder: str, prefix: str, layer: nn.Module) -> nn.Module:
    if path := checkpoint.file(posixpath.join(folder, "model.safetensors")):
        weights = hub.require("safetensors.torch").load_file(path)
    elif path := checkpoint.file(posixpath.join(folder, "pytorch_model.bin")):
        weights = torch.load(path, map_location="cpu", weights_only=True)
    else:
        raise BadFileError(f"{checkpoint.name} lacks the weights of its module {folder}.")
    layer.load_state_dict({key.removeprefix(prefix): weight for key, weight in weights.items()})
    return layer.requires_grad_(False)


def _layers(checkpoint: hub.Checkpoint, kind: str, folder: str) -> list[nn.Module]:
    if kind in ("Normalize", "Dropout"):
        return [_Normalize()] if kind == "Normalize" else []
    settings = checkpoint.settings(posixpath.join(folder, "config.json"))
    if kind == "LayerNorm":
        return [_with_weights(checkpoint, folder, "norm.", nn.LayerNorm(settings["dimension"]))]
    activation = settings.get("activation_function", "Tanh").rpartition(".")[2]
    if kind != "Dense" or activation not in _ACTIVATIONS or settings.get("use_residual"):
        raise refusal(checkpoint.name, f"has a module of an unknown kind in {folder} ({kind})")
    linear = nn.Linear(settings["in_features"], settings["out_features"], settings.get("bias", True))
    return [_with_weights(checkpoint, folder, "linear.", linear), getattr(nn, activation)()]


def _steps(checkpoint: hub.Checkpoint, modules: Any, has_prompt: bool) -> tuple[list[str], list[nn.Module]]:
    listed = [(module["type"].rpartition(".")[2], module["path"]) for module in modules]
    kinds = [kind for kind, _ in listed]
    if kinds[:2] != ["Transformer", "Pooling"] or listed[0][1]:
        raise refusal(checkpoint.name, f"does not start with a transformer and its pooling ({', '.join(kinds)})")
    pooling = checkpoint.settings(posixpath.join(listed[1][1], "config.json"))
    if has_prompt and not pooling.get("include_prompt", True):
        raise refusal(checkpoint.name, "leaves its prompt out of the pooling")
    return _poolings(checkpoint.name, pooling), [layer for step in listed[2:] for layer in _layers(checkpoint, *step)]


def _is_causal(model: Any) -> bool:
    """Whether the first token's state is blind to the second."""
    first, second = model(input_ids=torch.tensor([[3, 4], [3, 5]]))[0][:, 0]
    return torch.allclose(first, second, atol=1e-6)


def _auto_class(config: Any, _architecture: str) -> str | None:
    if config.model_type in ("t5", "mt5", "umt5"):
        return "AutoModelForTextEncoding"
    is_encoder = not getattr(config, "is_encoder_decoder", False) and text.is_text_model(config, "AutoModel")
    return "AutoModel" if is_encoder else None


def _build(checkpoint: hub.Checkpoint, auto_class: str, options: Options) -> Model:
    original, loaded = checkpoint.model(auto_class), checkpoint.any_tokenizer()
    encoding = checkpoint.settings("sentence_bert_config.json")
    usage = checkpoint.settings("config_sentence_transformers.json")
    prompts = usage.get("prompts") or {}
    if modules := checkpoint.json("modules.json"):
        with checkpoint.reading("modules"):
            poolings, steps = _steps(checkpoint, modules, any(prompts.values()))
    else:  # As sentence-transformers takes a plain model.
        poolings, steps = ["lasttoken" if _is_causal(original) else "mean"], []
    if encoding.get("do_lower_case") and (backend := getattr(loaded, "backend_tokenizer", None)):
        normalizers = hub.require("tokenizers.normalizers")
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])
    length = length_of(checkpoint.name, original, options.max_length, text.DEFAULT_LENGTH)
    calls = text.random_texts(original.config.get_text_config(), length, options.max_batch or text.MOST_TEXTS)
    model = text.exported(_Embedder(original, poolings, steps), checkpoint.name, loaded, [call[:2] for call in calls])
    if prompt := prompts.get(usage.get("default_prompt_name")):
        model.constants[metadata.PROMPT] = prompt
    return model


TASK = Task("embeddings", _auto_class, _build, "Model", text.OPTIONS, only_if_named=True)
