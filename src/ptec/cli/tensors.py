"""Tensors in and out of `ptec run`: from files and shapes, to files and text."""

import io
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ptec import files
from ptec.dtypes import FLOATS
from ptec.errors import BadFileError, PtecError
from ptec.pte.model import Method
from ptec.pte.text import count_text
from ptec.runtime import inputs

Given = torch.Tensor | tuple[int, ...]

_SHOWN = 6


def _load(path: Path) -> list[Any]:
    if path.suffix == ".npy":
        return [np.load(path, allow_pickle=False)]
    if path.suffix == ".npz":
        with np.load(path, allow_pickle=False) as archive:
            return list(archive.values())
    leaves: list[Any] = torch.utils._pytree.tree_leaves(torch.load(path, map_location="cpu", weights_only=True))
    return leaves


def read(text: str) -> list[Given]:
    """A shape, or the tensors in a file. Nothing in the file is run."""
    if re.fullmatch(r"\d+([x,]\d+)*", text):
        return [tuple(map(int, re.split("[x,]", text)))]
    try:
        found = [x for x in _load(Path(text)) if isinstance(x, torch.Tensor | np.ndarray)]
        tensors: list[Given] = [torch.as_tensor(x).detach() for x in found]
    except Exception:  # The loaders raise every kind of error on a damaged file.
        tensors = []
    if not tensors:
        raise BadFileError(
            f"Cannot read tensors from {text}: it is {files.describe(text)}. "
            "Give a whole .npy, .npz or .pt file that holds only tensors, or a shape such as 2x16."
        )
    return tensors


def integers_to_try(method: Method, given: list[Given]) -> list[int]:
    """For made-up integer tensors. Ones suit masks and most indices, zeros positions, and a size suits lengths."""
    declared = inputs.tensor_inputs(method)
    pairs = list(zip(declared, given or [x.sizes for x in declared], strict=False))
    made_up = [wanted.dtype for wanted, item in pairs if isinstance(item, tuple) and wanted.dtype not in FLOATS]
    if not made_up:
        return [1]
    shapes = [item if isinstance(item, tuple) else item.shape for wanted, item in pairs if wanted.dynamic]
    return [1, 0, *sorted({size for shape in shapes for size in shape if size > 1}, reverse=True)]


def completed(method: Method, given: list[Given], integer: int, seed: int) -> list[Any]:
    """The method's inputs, with values made up for shapes. With nothing given, each has its largest shape."""
    declared = inputs.tensor_inputs(method)
    if given and len(given) != len(declared):
        takes = f"{count_text(len(declared), 'tensor')} ({', '.join(map(str, declared))})"
        raise PtecError(f"The method {method.name} takes {takes}, but --input gives {len(given)}.")
    generator, tensors = torch.Generator().manual_seed(seed), []
    for position, (wanted, item) in enumerate(zip(declared, given or [x.sizes for x in declared], strict=True)):
        if isinstance(item, tuple):
            inputs.require_fit(method, position, wanted, item)
            item = inputs.made_up(wanted, item, integer, generator)
        tensors.append(item)
    return inputs.with_literals(method, tensors)


def preview(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return repr(value)
    first = [f"{x:.4g}" if isinstance(x, float) else str(x) for x in value.flatten()[:_SHOWN].tolist()]
    return f"{inputs.type_text(value)}  {' '.join(first)}{' ...' * (value.numel() > _SHOWN)}"


def _array(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return np.array([] if value is None else value)
    return (value.float() if value.dtype is torch.bfloat16 else value).numpy()


def write(values: list[Any], path: Path) -> None:
    """The format follows the name's suffix."""
    if path.suffix == ".npy" and len(values) != 1:
        raise PtecError(f"{path} can hold one output, and there are {len(values)}. Name a .npz or .pt file.")
    with files.atomic_write(path) as file:
        if path.suffix == ".npy":
            np.save(file, _array(values[0]))
        elif path.suffix == ".npz":
            np.savez(file, *map(_array, values))
        else:
            buffer = io.BytesIO()  # Writing for itself, PyTorch reports a full disk as a failed assertion.
            torch.save(values, buffer)
            file.write(buffer.getbuffer())
