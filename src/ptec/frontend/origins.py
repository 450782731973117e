"""Which module and line of the user's model a traced node comes from."""

import os
import re
from functools import lru_cache
from pathlib import PurePath

import torch

from ptec.notes import Origin

_FRAME = re.compile(r'File "([^"]+)", line (\d+)[^\n]*(?:\n    ([^\n]*))?')
# A saved program may come from a machine where torch lies elsewhere.
_LIBRARY = re.compile(r"-packages[/\\]torch[/\\]|^<")
_LIBRARY_FOLDERS = tuple(
    f"{folder}{os.sep}" for folder in (PurePath(torch.__file__).parent, PurePath(__file__).parents[1])
)


def is_users(filename: str) -> bool:
    return not (_LIBRARY.search(filename) or filename.startswith(_LIBRARY_FOLDERS))


@lru_cache(maxsize=4096)
def _line(stack_trace: str) -> tuple[str, str]:
    frames = _FRAME.findall(stack_trace)
    frames = [f for f in frames if is_users(f[0])] or [f for f in frames if "nn" in PurePath(f[0]).parts]
    if not frames:
        return "", ""
    filename, number, code = frames[-1]
    return f"{PurePath(filename).name}:{number}", code.strip()


def frames_of(node: torch.fx.Node) -> list[tuple[str, int]]:
    """The file and the line of each call that led to the node, from the outermost."""
    return [(filename, int(number)) for filename, number, _ in _FRAME.findall(node.meta.get("stack_trace") or "")]


def origin_of(node: torch.fx.Node) -> Origin:
    modules = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    module = modules[-1] if modules and not modules[-1].startswith("_empty") else ""
    return Origin(module, *_line(node.meta.get("stack_trace") or ""))
