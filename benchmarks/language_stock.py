"""A Llama-style model through ExecuTorch's own language-model recipe: XNNPACK, with its SDPA and cache operators."""

import json
import tempfile
from pathlib import Path

import torch


def _write_checkpoint(name: str, checkpoint: Path, params: Path) -> None:
    """The recipe has a transformer of its own, which takes Meta's names for the weights and the sizes."""
    from executorch.examples.models.qwen3.convert_weights import qwen_3_tune_to_meta
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    config = model.config
    torch.save(qwen_3_tune_to_meta(model.state_dict()), checkpoint)
    sizes = {
        "dim": config.hidden_size,
        "hidden_dim": config.intermediate_size,
        "n_layers": config.num_hidden_layers,
        "n_heads": config.num_attention_heads,
        "n_kv_heads": config.num_key_value_heads,
        "norm_eps": config.rms_norm_eps,
        "rope_theta": config.rope_parameters["rope_theta"],
        "vocab_size": config.vocab_size,
        "use_hf_rope": True,
    }
    params.write_text(json.dumps(sizes))


def build(name: str, path: Path, max_length: int, chunk: int, quantize: str | None) -> None:
    from executorch.examples.models.llama.export_llama_lib import export_llama
    from executorch.extension.llm.export.config.llm_config import LlmConfig

    with tempfile.TemporaryDirectory() as folder:
        checkpoint, params = Path(folder, "weights.pth"), Path(folder, "params.json")
        _write_checkpoint(name, checkpoint, params)
        config = LlmConfig()
        config.base.checkpoint, config.base.params = str(checkpoint), str(params)
        config.model.use_kv_cache = config.model.use_sdpa_with_kv_cache = True
        config.backend.xnnpack.enabled = config.backend.xnnpack.extended_ops = True
        # Its longest input is one less than max_seq_length.
        config.export.max_seq_length, config.export.max_context_length = chunk + 1, max_length
        config.export.output_name = str(path)
        if quantize:
            config.quantization.qmode, config.quantization.group_size = quantize, 32
            config.quantization.embedding_quantize = "4,32"
        export_llama(config)
