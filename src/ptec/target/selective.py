"""Operator lists of selective builds: reading a user's, and giving the one that a file needs."""

import json
import os
import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ptec.errors import BadFileError, PtecError, PtecWarning
from ptec.target.names import qualified
from ptec.target.table import rows

_NAME = re.compile(r"(\w+::)?[A-Za-z_]\w*(\.\w+)?")
_YAML = re.compile(r"^\s*(- |\w+:(\s|$))", re.MULTILINE)
_LIBRARY_OPTION = "-DEXECUTORCH_BUILD_KERNELS_"
_LIST_OPTION = "-DEXECUTORCH_SELECT_OPS_LIST="


def read_operators(path: str | os.PathLike[str]) -> frozenset[str] | None:
    """The operators in a file, in any form that `parse_operators` takes."""
    try:
        contents = Path(path).read_bytes()
        # Names are ASCII, as JSON's first characters are, so its way to tell UTF-8, -16 and -32 apart holds here.
        return parse_operators(contents.decode(json.detect_encoding(contents), errors="replace"))
    except OSError as error:
        raise BadFileError(f"Cannot read the operator list {path}: {error.strerror}.") from error
    except PtecError as error:
        raise BadFileError(f"{path}: {error}") from error


def parse_operators(text: str) -> frozenset[str] | None:
    """The operators that `text` selects, or None if it selects them all.

    It is names separated by commas or white space, a `selected_operators.yaml`, or a YAML list of `op` and `func`
    entries, as EXECUTORCH_SELECT_OPS_YAML takes.
    """
    if _YAML.search(text):
        names = _from_yaml(text)
    else:
        words = re.split(r"""[\s,"']+""", re.sub(r"#[^\r\n]*", "", text))
        names = [word.removeprefix(_LIST_OPTION) for word in words if not word.startswith(_LIBRARY_OPTION)]
        names = [name for name in names if name]
    if names is None:
        return None
    for name in names:
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise PtecError(f"{name!r:.80} is not the name of an operator. A name looks like aten::add.out.")
    return spelled(names)


def spelled(names: Iterable[str]) -> frozenset[str]:
    """The names as the runtime has them, whatever their case. Warns of those that select nothing."""
    kernels = {name.lower(): name for name in rows()}
    operators = frozenset(kernels.get(name.lower(), name) for name in map(qualified, names))
    if unknown := sorted(name for name in operators if name.lower().startswith("aten::") and name not in rows()):
        warnings.warn(
            f"The runtime has no kernel named {', '.join(unknown)}. List out variants, such as aten::add.out.",
            PtecWarning,
            stacklevel=2,
        )
    return operators


def _from_yaml(text: str) -> list[Any] | None:
    import yaml

    try:
        document = yaml.safe_load(text)
    except (yaml.YAMLError, RecursionError) as error:
        raise PtecError(f"The operator list is not valid YAML: {error}") from error
    if isinstance(document, list):
        return [_entry_name(entry) for entry in document]
    if not isinstance(document, dict) or not isinstance(document.get("operators"), dict):
        raise PtecError("A YAML operator list is either a list of `op` entries, or has a mapping named `operators`.")
    if document.get("include_all_operators"):
        return None
    names = []
    for name, options in document["operators"].items():
        is_family = isinstance(options, dict) and options.get("include_all_overloads")
        overloads = (
            [kernel for kernel in rows() if kernel.partition(".")[0].lower() == str(name).lower()] if is_family else []
        )
        names += overloads or [name]
    return names


def _entry_name(entry: Any) -> Any:
    if not isinstance(entry, dict):
        return entry
    signature = entry.get("op") or entry.get("func")
    return signature.partition("(")[0].strip() if isinstance(signature, str) else entry


def _library(name: str) -> str | None:
    return rows()[name].library if name in rows() else None


def operator_list(called: Iterable[str]) -> str:
    """The value of EXECUTORCH_SELECT_OPS_LIST for a file that calls these operators. Every build has the primitives."""
    return ",".join(sorted({name for name in called if _library(name) != "prim"}))
