"""Whisper's spectrogram as a method, so that an app needs no code for it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ptec import frontend
from ptec.api.model import Model, Trial
from ptec.hf import metadata, processing
from ptec.hf.tasks.encoder import axes

METHOD = "mel"
_DECADES = 8  # Of power that are kept below the loudest.


class _Spectrogram(nn.Module):
    window: Tensor
    filters: Tensor

    def __init__(self, processor: Any) -> None:
        super().__init__()
        self.count, self.hop = processor.n_samples, processor.hop_length
        self.register_buffer("window", torch.hann_window(processor.n_fft))
        self.register_buffer("filters", torch.tensor(processor.mel_filters, dtype=torch.float32))

    def forward(self, samples: Tensor) -> Tensor:
        padded = nn.functional.pad(samples, (0, self.count - samples.shape[0]))
        spectrum = torch.stft(padded, len(self.window), self.hop, window=self.window, return_complex=True).T[:-1]
        levels = ((spectrum.real.square() + spectrum.imag.square()) @ self.filters).clamp(min=1e-10).log10()
        return (torch.maximum(levels, levels.max() - _DECADES).T[None] + 4) / 4


def is_plain(processor: Any) -> bool:
    """Whether it makes Whisper's spectrogram, with no step of its own."""
    has_more = getattr(processor, "dither", 0) or getattr(processor, "do_normalize", False)
    return type(processor).__name__ == "WhisperFeatureExtractor" and not has_more


def exported(processor: Any) -> Model:
    most = processor.n_samples
    clips = [np.random.default_rng(0).standard_normal(count, np.float32) / 8 for count in (most // 7, 1, most)]
    example = (torch.from_numpy(clips[0]),)
    program = frontend.export(_Spectrogram(processor).eval(), example, dynamic_shapes=(axes(samples=(1, most)),))
    model = Model({METHOD: program}, {metadata.MIN_SAMPLES: 1, metadata.MAX_SAMPLES: most})
    model._trials = lambda _recipe: [
        Trial(METHOD, [torch.from_numpy(clip)], [processing.features(processor, clip)]) for clip in clips
    ]
    return model
