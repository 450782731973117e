"""Text to speech with VITS."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ptec.api.model import Model
from ptec.hf import hub, metadata, tokenizer
from ptec.hf.tasks.encoder import Call, Encoder, axes, token_ids
from ptec.hf.tasks.task import Options, Task

_DEFAULT_LENGTH = 512
_FRAMES_A_TOKEN = 4  # Speech has two or three.
_LEAST_FRAMES = 1024


class _StoredNoise(TorchFunctionMode):
    """Noise comes from the file, so that a text always sounds the same and can be compared with transformers'."""

    def __init__(self, for_durations: Tensor, for_frames: Tensor) -> None:
        super().__init__()
        self._for_durations, self._for_frames = for_durations, for_frames

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.randn:
            return self._for_durations.narrow(2, 0, args[2])
        if func is torch.randn_like:
            return self._for_frames.narrow(2, 0, args[0].shape[2])
        if func is torch.arange and isinstance(args[0], Tensor):  # The frames are counted here.
            most = self._for_frames.shape[2]
            torch._assert_async(args[0] <= most, "The speech is too long. Shorten the text, or raise --max-length")
            frames = args[0].item()
            torch._check(frames >= 1)
            torch._check(frames <= most)
            return func(frames, **kwargs)
        return func(*args, **(kwargs or {}))


def _spline(inner: Callable[..., Any], x: Tensor, widths: Tensor, heights: Tensor, slopes: Tensor, **given: Any) -> Any:
    """The identity beyond its bounds. transformers picks out the numbers within them, where this computes all."""
    settings = {"min_bin_width": 1e-3, "min_bin_height": 1e-3, "min_derivative": 1e-3} | given
    bound = settings["tail_bound"]
    slopes = nn.functional.pad(slopes, (1, 1), value=math.log(math.expm1(1 - settings["min_derivative"])))
    bent, _ = inner(x.clamp(-bound, bound), widths, heights, slopes, **settings)
    return torch.where(x.abs() <= bound, bent, x), torch.zeros_like(x)


def _by_distance(attention: Any, table: Tensor, length: int) -> Tensor:
    """A row for each distance from 1 - length to length - 1, of zeros past the window, with no branch on `length`."""
    rows = torch.arange(2 * length - 1) + (attention.window_size + 2 - length)
    return nn.functional.pad(table, (0, 0, 1, 1)).index_select(1, rows.clamp(0, table.shape[1] + 1))


@contextmanager
def _traceable(model: Any) -> Iterator[None]:
    code = sys.modules[type(model).__module__]
    with (
        mock.patch.object(
            code, "_unconstrained_rational_quadratic_spline", partial(_spline, code._rational_quadratic_spline)
        ),
        mock.patch.object(code, "torch_compilable_check", lambda *_: None, create=True),  # The clamp sees to it.
        mock.patch.object(code.VitsAttention, "_get_relative_embeddings", _by_distance),
    ):
        yield


class _Speaker(Encoder):
    for_durations: Tensor
    for_frames: Tensor

    def __init__(self, model: Any, max_length: int) -> None:
        super().__init__(model)
        random, frames = torch.Generator().manual_seed(0), max(_LEAST_FRAMES, _FRAMES_A_TOKEN * max_length)
        self.register_buffer("for_durations", torch.randn(1, 2, max_length, generator=random))
        self.register_buffer("for_frames", torch.randn(1, model.config.flow_size, frames, generator=random))

    def forward(self, input_ids: Tensor) -> list[Tensor]:
        with _traceable(self.model):
            return self.wanted(input_ids)

    def wanted(self, *call: Tensor) -> list[Tensor]:
        with _StoredNoise(self.for_durations, self.for_frames):
            return [self.model(*call, return_dict=True).waveform]


def _build(checkpoint: hub.Checkpoint, auto_class: str, options: Options) -> Model:
    original, loaded = checkpoint.model(auto_class), checkpoint.any_tokenizer()
    for layer in original.modules():
        if nn.utils.parametrize.is_parametrized(layer, "weight"):
            nn.utils.parametrize.remove_parametrizations(layer, "weight")
    length, random = options.max_length or _DEFAULT_LENGTH, torch.Generator().manual_seed(0)
    shapes = [(1, min(count, length)) for count in (9, 1, 3, 61)]
    calls: list[Call] = [(torch.randint(original.config.vocab_size, shape, generator=random),) for shape in shapes]
    model = _Speaker(original, length).exported(calls, (axes(batch=(1, 1), tokens=(1, length)),))
    model.constants |= {metadata.SAMPLE_RATE: original.config.sampling_rate, metadata.CHUNK_LENGTH: length}
    model._calls_for = lambda path: (("forward", (ids,)) for ids in token_ids(loaded, path, length))
    if loaded is not None:
        characters = loaded.convert_ids_to_tokens(list(range(loaded.vocab_size)))
        model.constants[metadata.CHARACTERS] = [character or "" for character in characters]
        model.constants[metadata.TOKENIZER_FILES] = tokenizer.packed(loaded)
        if getattr(loaded, "add_blank", False):
            model.constants[metadata.BLANK] = 0
    return model


def _auto_class(config: Any, _architecture: str) -> str | None:
    return "AutoModel" if config.model_type == "vits" else None


TASK = Task("text-to-speech", _auto_class, _build, "Model")
