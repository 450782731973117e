"""What each kind of cache costs SmolLM2-135M, and the speed of each kind of recurrent layer beside transformers.

    python -m benchmarks.state [caches] [layers]

One thread, CPU time, medians of calls that take turns. The recurrent models have random weights, the widths of
published ones, four layers and a small vocabulary.
"""

import argparse
import itertools
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

import ptec
from benchmarks import engines, measure
from ptec import hf
from ptec.hf.generation import LanguageModel
from ptec.hf.state.storage import KINDS
from ptec.hf.tasks.language import CHUNK_LENGTH

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEAR, FAR = 20, 1500
STRIDE = 6  # Every sixth token of the text is scored.
LAYERS: dict[str, tuple[str, dict[str, Any]]] = {
    "Short convolution, LFM2-350M": (
        "lfm2",
        {"hidden_size": 1024, "intermediate_size": 6656, "layer_types": ["conv"] * 4},
    ),
    "Gated delta rule, Qwen3.5-0.8B": (
        "qwen3_5_text",
        {
            "hidden_size": 1024,
            "intermediate_size": 3584,
            "linear_num_value_heads": 16,
            "layer_types": ["linear_attention"] * 4,
        },
    ),
    "Mamba, 130M": ("mamba", {"hidden_size": 768}),
    "Mamba 2, 130M": ("mamba2", {"hidden_size": 768, "num_heads": 24, "n_groups": 1}),
}


def _compiled(source: str, path: Path, cache: str | None = None) -> LanguageModel:
    ptec.compile(hf.load(source, cache=cache)).save(path)
    return LanguageModel(path)


def compare_caches(folder: Path) -> None:
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL).encode(topics["execmodel"] + topics["types"])[:FAR]
    original = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    want = original(torch.tensor([tokens]), logits_to_keep=torch.arange(STRIDE - 1, FAR, STRIDE)).logits[0]
    want = want.double().log_softmax(-1)
    rows, calls = {}, {}
    for cache in KINDS:
        model = _compiled(MODEL, folder / f"{cache}.pte", cache)
        got = torch.stack([model.logits(tokens[at : at + STRIDE], at).clone() for at in range(0, FAR, STRIDE)])
        divergence = (want.exp() * (want - got.double().log_softmax(-1))).sum(-1).mean()
        rows[cache] = f"| {cache} | {divergence:.1e} | {(got.argmax(-1) == want.argmax(-1)).float().mean():.1%} |"
        calls |= {f"{cache} {start}": partial(model.logits, [100], start) for start in (NEAR, FAR)}
    times = measure.interleaved(calls)
    print(f"| Cache | KL | Same token | Step at {NEAR} (ms) | Step at {FAR} (ms) |\n{'|---' * 5}|")
    for cache, row in rows.items():
        print(row, *(f"{times[f'{cache} {start}']:.1f} |" for start in (NEAR, FAR)))


def _stepper(path: Path, start: int) -> Callable[[], object]:
    """Recurrent state cannot jump to a position, so each call takes the next one, from `start`."""
    model, positions = LanguageModel(path), itertools.count(start)
    model.logits([100] * start, 0)
    return lambda: model.logits([100], next(positions))


def _layer_times(folder: Path, family: str, sizes: dict[str, Any]) -> list[float]:
    config = transformers.AutoConfig.for_model(family, vocab_size=256, num_hidden_layers=4, **sizes)
    original = transformers.AutoModelForCausalLM.from_config(config).eval()
    original.save_pretrained(folder / family)
    model, prompt = _compiled(str(folder / family), folder / f"{family}.pte"), list(range(CHUNK_LENGTH))
    cache = transformers.DynamicCache(config=config)
    # transformers cannot size a mask from a cache that has no attention layer.
    masks = dict.fromkeys(["full_attention", *sizes["layer_types"]]) if "layer_types" in sizes else None
    cached = partial(original, attention_mask=masks, cache=cache, use_cache=True)
    cached(torch.tensor([prompt]))
    calls = {
        "prefill": partial(model.logits, prompt, 0),
        "eager prefill": partial(original, torch.tensor([prompt]), use_cache=False),
        "near": _stepper(folder / f"{family}.pte", NEAR),
        "far": _stepper(folder / f"{family}.pte", FAR),
        "eager step": partial(cached, torch.tensor([[100]])),
    }
    return list(measure.interleaved(calls).values())


def compare_layers(folder: Path) -> None:
    print(f"| Layers | Prefill | In transformers | Step at {NEAR} | Step at {FAR} | In transformers |\n{'|---' * 6}|")
    for name, (family, sizes) in LAYERS.items():
        print(f"| {name} |", *(f"{time:.1f} |" for time in _layer_times(folder, family, sizes)), flush=True)


def main() -> None:
    parts = {"caches": compare_caches, "layers": compare_layers}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)} (default: both)")
    names = parser.parse_args().parts or list(parts)
    engines.use_threads(1)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        for name in names:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
