"""The rows that tell what an app must provide for a method, and what XNNPACK takes from the heap."""

from ptec.pte.text import size_text
from ptec.report.description import Json

_LABELS = {
    "method_allocator": "method allocator",
    "temporary_allocator": "temporary allocator",
    "unplanned": "unplanned tensors",
    "total": "from the app in all",
}
_XNNPACK_LABELS = {"workspace": "workspace", "packed_weights": "packed weights", "operators": "operators"}


def memory_rows(method: Json) -> list[list[str]]:
    """They follow the rows of the arenas, which the total includes. Sizes to allocate are given to the byte."""
    sizes = {label: method["memory"][key] for key, label in _LABELS.items()}
    estimates = {f"XNNPACK's {label}": method["xnnpack"][key] for key, label in _XNNPACK_LABELS.items()}
    if any(estimates.values()):
        estimates["working memory in all"] = method["working_memory"]
    return [
        *([label, _exactly(size)] for label, size in sizes.items() if size),
        *([label, f"about {size_text(size)}"] for label, size in estimates.items() if size),
    ]


def _exactly(size: int) -> str:
    return size_text(size) if size < 1024 else f"{size_text(size)} ({size:,} bytes)"
