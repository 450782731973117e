"""Tensors in and out of `ptec run`: from files and shapes, to files and text."""

import io
import re
import warnings
from collections import Counter
from itertools import dropwhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import _pytree as pytree

from ptec import files
from ptec.dtypes import FLOATS
from ptec.errors import BadFileError, PtecError, PtecWarning
from ptec.pte import input_names
from ptec.pte.model import Method, Tensor
from ptec.pte.text import count_text
from ptec.runtime import inputs

Given = torch.Tensor | tuple[int, ...]

_SHOWN = 6
_ADVICE = "Give a whole .npy, .npz or .pt file that holds only tensors of numbers, or a shape such as 2x16."


class Item(NamedTuple):
    given: Given
    key: str = ""  # What its file calls it.


def _load(path: Path) -> list[tuple[str, Any]]:
    if files.suffix(path) == ".npy":
        return [("", np.load(path, allow_pickle=False))]
    if files.suffix(path) == ".npz":
        with np.load(path, allow_pickle=False) as archive:
            return [("" if re.fullmatch(r"arr_\d+", key) else key, array) for key, array in archive.items()]
    leaves = pytree.tree_leaves_with_path(torch.load(path, map_location="cpu", weights_only=True))
    return [(_key(steps), leaf) for steps, leaf in leaves]


def _key(steps: tuple[Any, ...]) -> str:
    """Joined as export joins the name of a tensor in a container. A place in a list alone is no name."""
    parts = [str(step.key if isinstance(step, pytree.MappingKey) else getattr(step, "idx", "")) for step in steps]
    return "_".join(dropwhile(str.isdigit, parts))


def _tensor(x: Any) -> torch.Tensor:
    if isinstance(x, np.ndarray):
        x = x.astype(x.dtype.newbyteorder("="), copy=False)
    return torch.as_tensor(x).detach()


def read(text: str) -> list[Item]:
    """A shape, or the tensors in a file. Nothing in the file is run."""
    if re.fullmatch(r"\d+([xX,]\d+)*", text):
        return [Item(tuple(map(int, re.split("[xX,]", text))))]
    try:
        found = [(key, x) for key, x in _load(Path(text)) if isinstance(x, torch.Tensor | np.ndarray)]
    except Exception:  # The loaders raise every kind of error on a damaged file.
        found = []
    if not found:
        is_known = files.describe(text) in ("a NumPy array", "a zip archive")
        raise BadFileError(
            f"Cannot read tensors from {text}: it is {files.describe(text)}"
            f"{', but is cut short or holds other objects' * is_known}. {_ADVICE}"
        )
    for key, x in found:
        if isinstance(x, np.ndarray) and (x.dtype.kind not in "biufc" or x.dtype.char in "gG"):
            raise BadFileError(f"Cannot read tensors from {text}: {key or 'it'} holds {x.dtype.name}. {_ADVICE}")
    return [Item(_tensor(x), key) for key, x in found]


def _position(key: str, names: list[str]) -> int | None:
    """Export writes names in lower case, and puts a dictionary's own name before each of its keys."""
    key = re.sub(r"\W", "_", key.lower())
    names = [name.lower() for name in names]
    if key in names:
        return names.index(key)
    found = [position for position, name in enumerate(names) if name.endswith(f"_{key}")]
    return found[0] if key and len(found) == 1 else None


def arranged(method: Method, items: list[Item]) -> list[Given]:
    """In the method's order: what has an input's name goes to that input, and the rest fill the gaps in turn."""
    if len(items) < 2 or len(items) != len(inputs.tensor_inputs(method)):
        return [item.given for item in items]
    pairs = zip(input_names.read(method), method.inputs, strict=False)
    names = [name for name, index in pairs if isinstance(method.values[index], Tensor)]
    positions = [_position(item.key, names) for item in items]
    counts = Counter(positions)
    placed: dict[int, Given] = {}
    others = []
    for item, position in zip(items, positions, strict=True):
        if position is not None and counts[position] == 1:
            placed[position] = item.given
        else:
            others.append(item)
    if keys := [item.key for item in others if item.key]:
        reason = f"The inputs of {method.name} are {', '.join(names)}" if names else "The file does not name its inputs"
        fix = "Name them as the inputs are named." if names else "To match them by name, compile it with ptec again."
        warnings.warn(f"{reason}, so {', '.join(keys)} went by position. {fix}", PtecWarning, stacklevel=2)
    rest = iter(others)
    return [placed[position] if position in placed else next(rest).given for position in range(len(items))]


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
    suffix = files.suffix(path)
    if suffix == ".npy" and len(values) != 1:
        raise PtecError(f"{path} can hold one output, and there are {len(values)}. Name a .npz or .pt file.")
    with files.atomic_write(path) as file:
        if suffix == ".npy":
            np.save(file, _array(values[0]))
        elif suffix == ".npz":
            np.savez(file, *map(_array, values))
        else:
            buffer = io.BytesIO()  # Writing for itself, PyTorch reports a full disk as a failed assertion.
            torch.save(values, buffer)
            file.write(buffer.getbuffer())


def as_lists(value: Any) -> Any:
    """For JSON. A complex number is a pair."""
    if not isinstance(value, torch.Tensor):
        return value
    return (torch.view_as_real(value) if value.is_complex() else value).tolist()
