"""llama.cpp as a peer: writing its files, and running its tools."""

import json
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

# Each with whether it is made with an importance matrix.
FORMATS = {"Q4_0": True, "Q4_K_M": True, "Q5_K_M": True, "Q8_0": False}


def _write_gguf(model: Any, tokenizer: Any, path: Path) -> None:
    """For a Llama model with SmolLM's tokenizer, in float32."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    ids = list(range(config.vocab_size))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(ids))
    special = tokenizer.added_tokens_decoder
    writer.add_token_types([gguf.TokenType.CONTROL if id in special else gguf.TokenType.NORMAL for id in ids])
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_eos_token_id(config.eos_token_id)
    writer.add_add_bos_token(False)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, and transformers halves.
            weight = weight.reshape(-1, 2, config.head_dim // 2, weight.shape[1]).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@dataclass(frozen=True)
class LlamaCpp:
    tools: Path
    folder: Path  # Keeps its files between runs.

    def _run(self, tool: str, *arguments: object) -> str:
        command = [self.tools / f"llama-{tool}", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            raise SystemExit(f"llama-{tool} failed:\n{done.stderr[-2000:]}")
        return done.stdout

    def file(self, format: str) -> Path:
        return self.folder / f"{format}.gguf"

    def prepare(self, model: Any, tokenizer: Any, calibration: torch.Tensor) -> None:
        """Writes each format. The importance matrix comes from the tokens that ptec calibrates on."""
        exact, importance, text = self.file("F32"), self.file("imatrix"), self.folder / "calibration.txt"
        _write_gguf(model, tokenizer, exact)
        text.write_text("\n".join(tokenizer.batch_decode(calibration)), encoding="utf-8")
        self._run("imatrix", "-m", exact, "-f", text, "-o", importance, "--no-ppl", "--parse-special", "-t", 1)
        for format, is_weighted in FORMATS.items():
            self._run("quantize", *(["--imatrix", importance] * is_weighted), exact, self.file(format), format, 1)

    def divergences(self, text: str, chunks: int, length: int) -> dict[str, tuple[float, float]]:
        """For each format, its KL from float on the second half of each chunk, and its share of equal tokens."""
        (path := self.folder / "scored.txt").write_text(text, encoding="utf-8")
        shared = ["-f", path, "-c", length, "--chunks", chunks, "-t", 1, "--no-escape", "--no-warmup"]
        shared += ["--kl-divergence-base", self.folder / "float.kld"]
        self._run("perplexity", "-m", self.file("F32"), *shared, "-ctk", "f32", "-ctv", "f32", "-fa", "off")
        found = {}
        for format in FORMATS:
            printed = self._run("perplexity", "-m", self.file(format), *shared, "--kl-divergence")
            divergence, same = (re.findall(rf"{x}\s*:\s*([\d.]+)", printed)[0] for x in (r"Mean\s+KLD", "Same top p"))
            found[format] = float(divergence), float(same) / 100
        return found

    def rates(self, format: str, length: int, starts: tuple[int, ...], flash: bool) -> dict[tuple[int, int], float]:
        """The best tokens per second, by the tokens in a call and by the position."""
        options = "-t", 1, "-p", length, "-n", 16, "-d", ",".join(map(str, starts)), "-fa", int(flash), "-r", 3
        rows = json.loads(self._run("bench", "-m", self.file(format), *options, "-o", "json"))
        return {(row["n_prompt"] or 1, row["n_depth"]): max(row["samples_ts"]) for row in rows}
