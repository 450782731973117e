"""The rows that tell what an app must provide for a method."""

from ptec.pte.text import size_text
from ptec.report.description import Json

_LABELS = {
    "method_allocator": "method allocator",
    "temporary_allocator": "temporary allocator",
    "unplanned": "unplanned tensors",
    "total": "from the app in all",
}


def memory_rows(method: Json) -> list[list[str]]:
    """They follow the rows of the arenas, which the total includes. Sizes to allocate are given to the byte."""
    sizes = {label: method["memory"][key] for key, label in _LABELS.items()}
    return [[label, _exactly(size)] for label, size in sizes.items() if size]


def _exactly(size: int) -> str:
    return size_text(size) if size < 1024 else f"{size_text(size)} ({size:,} bytes)"
