"""The time to transcribe 10 s with Whisper-tiny, beside transformers' `generate` and ONNX Runtime.

    python -m benchmarks.speech [--keep FOLDER]

From samples to text, on one thread, by CPU time, as medians of calls that take turns. espeak-ng speaks the clip.
"""

import argparse
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
import transformers
from torch import Tensor
from torch.export import Dim

import ptec
from benchmarks import engines, measure
from ptec import hf
from ptec.hf import media, processing
from ptec.hf.tasks.seq2seq import state
from ptec.hf.uses import Request, seq2seq
from ptec.hf.uses.compiled import Compiled

MODEL = "openai/whisper-tiny"
TEXT = (
    "The weather is very nice today, so we will walk to the market and buy some bread. "
    "After that we can sit in the garden and read a book until the evening."
)
RATE, SECONDS = 16000, 10

Transcriber = Callable[[np.ndarray], str]


def clip(folder: Path) -> np.ndarray:
    subprocess.run(["espeak-ng", "-s", "160", "-w", folder / "clip.wav", TEXT], check=True)
    samples = media.read_audio(folder / "clip.wav", RATE)[: SECONDS * RATE]
    return np.pad(samples, (0, SECONDS * RATE - len(samples)))


def ours(path: Path, quantize: str | None) -> Transcriber:
    ptec.compile(hf.load(MODEL), quantize=quantize).save(path)
    return partial(seq2seq.transcript, Compiled(Request(path)))


def generate(model: Any, processor: Any, **settings: str) -> Transcriber:
    def transcript(samples: np.ndarray) -> str:
        tokens = model.generate(processing.features(processor.feature_extractor, samples), **settings)
        return str(processor.decode(tokens[0], skip_special_tokens=True)).strip()

    return transcript


class _Listening(torch.nn.Module):
    """Gives each layer's keys and values of the encoder's output, so that they are computed once."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, features: Tensor) -> list[Tensor]:
        encoded, heads = self.model.get_encoder()(features)[0], self.model.config.decoder_attention_heads
        layers = [layer.encoder_attn for layer in self.model.get_decoder().layers]
        return [
            part(encoded).unflatten(2, (heads, -1)).transpose(1, 2) for x in layers for part in (x.k_proj, x.v_proj)
        ]


class _Stepping(_Listening):
    def forward(self, token: Tensor, own: list[Tensor], cross: list[Tensor]) -> list[Tensor]:
        cache = transformers.EncoderDecoderCache(_cache(own), _cache(cross))
        unread = torch.zeros(1, cross[0].shape[2], self.model.config.d_model)
        logits = state.logits(self.model, token, unread, cache)
        return [logits, *(x for layer in cache.self_attention_cache.layers for x in (layer.keys, layer.values))]


def _cache(kept: list[Tensor]) -> Any:
    cache = transformers.DynamicCache(zip(kept[::2], kept[1::2], strict=True))
    for layer, keys, values in zip(cache.layers, kept[::2], kept[1::2], strict=True):
        layer.keys, layer.values = keys, values  # Not its copies of them.
    return cache


def _session(module: torch.nn.Module, inputs: Any, dims: Any, path: Path) -> Callable[..., Any]:
    if not path.exists():
        torch.onnx.export(module.eval(), inputs, path, dynamic_shapes=dims, verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    names = [entry.name for entry in session.get_inputs()]
    return lambda *arrays: session.run(None, dict(zip(names, arrays, strict=True)))


def onnx_runtime(model: Any, processor: Any, folder: Path) -> Transcriber:
    features = processing.features(processor.feature_extractor, np.zeros(RATE, np.float32))
    cross = [x.contiguous() for x in _Listening(model)(features)]
    own, dims = [x[:, :, :3].clone() for x in cross], [{2: Dim.DYNAMIC}] * len(cross)
    listen = _session(_Listening(model), (features,), None, folder / "whisper.encoder.onnx")
    example, static = (torch.tensor([[0]]), own, cross), [None] * len(cross)
    step = _session(_Stepping(model), example, (None, dims, static), folder / "whisper.decoder.onnx")
    settings = model.generation_config
    prompt = [settings.decoder_start_token_id, settings.lang_to_id["<|en|>"], settings.task_to_id["transcribe"]]

    def transcript(samples: np.ndarray) -> str:
        cross = listen(processing.features(processor.feature_extractor, samples).numpy())
        own, tokens = [x[:, :, :0] for x in cross], [*prompt, settings.no_timestamps_token_id]
        for at in range(settings.max_length):
            logits, *own = step(np.array([[tokens[at]]]), *own, *cross)
            if at == len(tokens) - 1:
                logits[..., settings.suppress_tokens] = -np.inf
                tokens.append(int(logits.argmax()))
            if tokens[-1] == settings.eos_token_id:
                break
        return str(processor.decode(tokens, skip_special_tokens=True)).strip()

    return transcript


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--keep", type=Path, default=Path("build/bench"), metavar="FOLDER")
    folder = parser.parse_args().keep
    folder.mkdir(parents=True, exist_ok=True)
    engines.use_threads(1)
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(MODEL).requires_grad_(False)
    processor, samples = transformers.AutoProcessor.from_pretrained(MODEL), clip(folder)
    transcribers = {
        "`generate`": generate(model, processor),
        "`generate`, told the language": generate(model, processor, language="en"),
        "ONNX Runtime": onnx_runtime(model, processor, folder),
        "ptec": ours(folder / "whisper.pte", None),
        "ptec, int8": ours(folder / "whisper.int8.pte", "int8"),
    }
    texts = {name: transcriber(samples) for name, transcriber in transcribers.items()}
    times = measure.interleaved({name: partial(transcriber, samples) for name, transcriber in transcribers.items()})
    print(f"{texts['`generate`']}\n\n| Engine | Time (ms) | Speed | Same text |\n|---|---|---|---|")
    for name, milliseconds in times.items():
        is_same = "yes" if texts[name] == texts["`generate`"] else f"no: {texts[name]}"
        print(f"| {name} | {milliseconds:.0f} | {times['`generate`'] / milliseconds:.2f}x | {is_same} |")


if __name__ == "__main__":
    main()
