"""The buffers that hold a model's state."""

import numpy as np
import torch
from torch import Tensor

from ptec.errors import PtecError

KINDS = ("float32", "float16", "int8")  # What keys and values may be stored as.


def checked_kind(asked: str | None) -> str:
    """`--quantize auto` asks for "auto"."""
    if asked not in (None, "auto", *KINDS):
        raise PtecError(f"There is no cache of {asked!r}. The choices are: {', '.join(KINDS)}.")
    return "float16" if asked == "auto" else asked or "float32"


class Cache(torch.nn.Module):
    """The buffers, each made when it is first asked for. So the model must run once before it is exported."""

    def __init__(self, max_length: int, chunk_length: int, kind: str = "float32") -> None:
        super().__init__()
        self.max_length, self.chunk_length, self.kind = max_length, chunk_length, kind

    def rows(self, window: int | None) -> int:
        """A layer with a sliding window keeps, in a ring, only what the first token of a chunk can still see."""
        return min(self.max_length, window + self.chunk_length - 1) if window else self.max_length

    def buffer(self, name: str, *shape: int, dtype: str = "float32") -> Tensor:
        if not hasattr(self, name):
            # NumPy's zeros take no memory until they are written, and a cache may be as large as the weights.
            self.register_buffer(name, torch.from_numpy(np.zeros(shape, dtype)))
        buffer: Tensor = getattr(self, name)
        return buffer

    def clear(self) -> None:
        for name, buffer in list(self.named_buffers()):
            setattr(self, name, torch.from_numpy(np.zeros(buffer.shape, buffer.numpy().dtype)))
