"""The options that several commands share, and reading the values of those that have a syntax."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from ptec.errors import BadFileError, PtecError
from ptec.recipes import RECIPES

_UNITS = {"": 1, "b": 1, "kb": 1000, "mb": 1000**2, "gb": 1000**3, "kib": 1024, "mib": 1024**2, "gib": 1024**3}
_RecipeName: Any = Literal[tuple(RECIPES)]

SOURCE_HELP = "model.pt2, file.py:function or hf:NAME."

File = Annotated[Path, Argument(metavar="FILE", help="A .pte file.", readable=False)]
Source = Annotated[str, Argument(metavar="SOURCE", help=SOURCE_HELP)]
Bound = Annotated[
    list[str] | None,
    Option("--bound", metavar="INPUT:AXIS=[MIN..]MAX", help="Bound a dynamic size, as in x:1=128. Can be repeated."),
]
Quantize = Annotated[_RecipeName | None, Option(help="auto: the least error in a size. static: for convolutions.")]
Calibrate = Annotated[
    Path | None, Option(metavar="PATH", help="Samples: a text file, a folder of images or clips, or .npz files.")
]
Cache = Annotated[
    Literal["float32", "float16", "int8"] | None, Option(help="How a language model stores keys and values.")
]
MaxLength = Annotated[int | None, Option(metavar="N", min=1, help="For hf: sources, the most tokens.")]
Task = Annotated[
    str | None, Option("--task", metavar="TASK", help="For hf: sources that can do several, such as embeddings.")
]
MaxBatch = Annotated[
    int | None, Option(metavar="N", min=1, help="For hf: sources, the most texts or images in a call.")
]
TrustRemoteCode = Annotated[bool, Option("--trust-remote-code", help="For hf: sources, run the repository's own code.")]
Release = Annotated[str, Option("--runtime", metavar="RELEASE", help="The oldest ExecuTorch that must run the file.")]
Operators = Annotated[Path | None, Option(metavar="FILE", help="The operator list of a selective build.")]
Weights = Annotated[Path | None, Option(metavar="FILE.ptd", help="Separate weights, if not beside the file.")]


def parse_bounds(texts: Iterable[str] | None) -> dict[str, dict[int, Any]]:
    bounds: dict[str, dict[int, Any]] = {}
    for text in texts or ():
        if not (match := re.fullmatch(r"(.+):(-?\d+)=(?:(\d+)\.\.)?(\d+)", text.strip())):
            raise PtecError(f"Cannot read --bound {text}. Write INPUT:AXIS=MAX, as in x:1=128, or x:1=2..128.")
        name, axis, least, most = match.groups()
        bounds.setdefault(name, {})[int(axis)] = int(most) if least is None else (int(least), int(most))
    return bounds


def parse_bytes(text: str | None) -> int | None:
    if text is None:
        return None
    if re.fullmatch(r"\d{1,3}(,\d{3}){1,4}", text):  # As messages print it. Before a unit, a comma is ambiguous.
        return int(text.replace(",", ""))
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *([a-z]*)", text.strip().lower())
    if not match or match[2] not in _UNITS:
        raise PtecError(f"Cannot read {text} as a number of bytes. Write it as 262144, 256KiB or 1.5MB.")
    return int(float(match[1]) * _UNITS[match[2]])


def _same_file(first: Path, second: Path) -> bool:
    try:
        return first.samefile(second) and first.is_file()
    except OSError:
        return os.path.realpath(first) == os.path.realpath(second)


def require_writable(outputs: Mapping[str, Path | None], inputs: Iterable[Path | None]) -> None:
    """Refuses, before the work starts, an output that cannot be written or that would replace a file in use."""
    taken = {path: "an input" for path in inputs if path}
    for flag, path in outputs.items():
        if path is None:
            continue
        if clash := next((role for other, role in taken.items() if _same_file(path, other)), None):
            raise PtecError(f"{flag} {path} would overwrite {clash} of this command. Choose another name.")
        if path.is_dir():
            raise PtecError(f"Cannot write {path}: it is a folder. Name a file.")
        if not path.parent.is_dir():
            raise PtecError(f"Cannot write {path}: its folder does not exist.")
        taken[path] = f"the {flag} file"


def python_source(source: str) -> tuple[Path, str] | None:
    """The file and the function, which is empty if none is named."""
    match = re.fullmatch(r"(.+\.py)(?::([^:/\\]*))?", source, re.DOTALL | re.IGNORECASE)
    return (Path(match[1]), match[2] or "") if match else None


def existing(samples: Path | None) -> Path | None:
    """Refuses it before the model is loaded."""
    if samples and not samples.exists():
        raise BadFileError(f"Cannot read {samples} to calibrate on: there is no such file or folder.")
    return samples


def cache_for(source: str, cache: str | None, quantize: str | None) -> str | None:
    """With --quantize auto, a model that has a cache keeps it in float16, unless the user chooses."""
    return "auto" if cache is None and quantize == "auto" and source.startswith("hf:") else cache


def source_file(source: str) -> Path:
    script = python_source(source)
    return script[0] if script else Path(source)
