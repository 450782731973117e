"""Reports for a terminal."""

from collections import Counter
from collections.abc import Iterable, Iterator

from ptec.pte.model import Executable
from ptec.pte.text import count_text, printable, size_text
from ptec.report.description import Json, Notes, describe
from ptec.report.needs import memory_rows

_CHANNELS_LAST = [0, 2, 3, 1]
_SUMMARY_ITEMS = 6
_LONGEST_ITEM = 80  # A constant method may return a whole chat template.


def text(executable: Executable, notes: Notes | None = None, *, name: str = "the program") -> str:
    """All that `describe` gives."""
    description = describe(executable, notes, name=name)
    lines = [f"{name}: {size_text(description['size'])}", *_table(contents_rows(description))]
    for method in description["methods"]:
        lines += ["", f"{method['name']}: {calls_text(method)}", *_table(method_rows(method) + memory_rows(method))]
        if method["tilings"]:
            lines += [f"  {tilings_text(method)}", *(f"  {line}" for line in _table(tiling_rows(method)))]
        if method["fallbacks"]:
            lines += ["  outside the delegate:", *(f"  {line}" for line in _table(fallback_rows(method)))]
    for title, rows in (("Backends", backend_rows(description)), ("Kernels", kernel_rows(description))):
        lines += ["", f"{title}:" if rows else f"{title}: none", *_table(rows)]
    return "\n".join(map(printable, lines))


def summary(executable: Executable, notes: Notes | None = None) -> str:
    """A few lines for each method."""
    description = describe(executable, notes)
    backends = ", ".join(backend["name"] for backend in description["backends"]) or "no delegates"
    lines = [
        f"Program: {size_text(description['size'])}, {backends}, {count_text(len(description['kernels']), 'kernel')}"
    ]
    for method in description["methods"]:
        inputs, outputs = (_some(map(_short_value_text, method[side])) for side in ("inputs", "outputs"))
        lines.append(f"  {method['name']}({inputs}) -> {outputs or 'nothing'}")
        if method["kernel_calls"] or method["delegate_calls"]:
            lines.append(f"    {calls_text(method)}")
        lines += [f"    arena {arena['id']}: {arena_text(arena)}" for arena in method["arenas"] if arena["size"]]
        if workspace := method["xnnpack"]["workspace"]:
            lines.append(f"    XNNPACK's workspace: about {size_text(workspace)}")
        if method["tilings"]:
            lines.append(f"    {tilings_text(method)}")
        outside: Counter[str] = Counter()
        for fallback in method["fallbacks"]:
            outside[fallback["operation"]] += fallback["count"]
        if outside:
            lines.append(
                f"    outside the delegate: {_some(f'{name} x{count}' for name, count in outside.most_common())}"
            )
    return "\n".join(map(printable, lines))


def calls_text(method: Json) -> str:
    counts = (("instructions", "instruction"), ("delegate_calls", "delegate call"), ("kernel_calls", "kernel call"))
    return ", ".join(count_text(method[key], noun) for key, noun in counts)


def tilings_text(method: Json) -> str:
    tilings = method["tilings"]
    extra_work = sum(tiling["extra_work"] for tiling in tilings)
    return f"tiled for the budget: {count_text(len(tilings), 'loop')}, {extra_work:.1%} more arithmetic"


def tiling_rows(method: Json) -> list[list[str]]:
    return [
        [f"{x['strips']} strips", f"+{x['extra_work']:.1%}", f"starts {x['first']}", f"ends {x['last']}"]
        for x in method["tilings"]
    ]


def arena_text(arena: Json) -> str:
    ratio = f" ({arena['size'] / arena['lower_bound']:.2f}x)" if arena["lower_bound"] else ""
    return f"{size_text(arena['size'])}, lower bound {size_text(arena['lower_bound'])}{ratio}"


def contents_rows(description: Json) -> list[list[str]]:
    rows = [
        [purpose.replace("_", " "), size_text(size), f"{size / description['size']:.1%}"]
        for purpose, size in description["contents"].items()
        if size
    ]
    if description["external_weights"]:
        rows.append(["in a .ptd file", count_text(description["external_weights"], "weight"), ""])
    return rows


def method_rows(method: Json) -> list[list[str]]:
    return [
        *([f"input {position}", _value_text(value)] for position, value in enumerate(method["inputs"])),
        *([f"output {position}", _value_text(value)] for position, value in enumerate(method["outputs"])),
        *([f"arena {arena['id']}", arena_text(arena)] for arena in method["arenas"]),
    ]


def fallback_rows(method: Json) -> list[list[str]]:
    return [[item["operation"], f"x{item['count']}", item["reason"], item["origin"]] for item in method["fallbacks"]]


def backend_rows(description: Json) -> list[list[str]]:
    return [[backend["name"], count_text(backend["delegates"], "delegate")] for backend in description["backends"]]


def kernel_rows(description: Json) -> list[list[str]]:
    return [
        [
            kernel["name"],
            count_text(kernel["calls"], "call"),
            f"{kernel['library']}, {kernel['since']} or later" if kernel["library"] else "not in ExecuTorch",
        ]
        for kernel in description["kernels"]
    ]


def _short_value_text(value: Json) -> str:
    order = value.get("dim_order", [])
    text: str = value["label"] or value["text"]
    if order == sorted(order):
        return text
    return f"{text} channels-last" if order == _CHANNELS_LAST else f"{text} in dim order {order}"


def _value_text(value: Json) -> str:
    order = value.get("dim_order", [])
    layout = "" if order == sorted(order) else f", dim order {order}"
    if order == _CHANNELS_LAST:
        layout += " (channels-last)"
    if value["label"] and value.get("dynamic"):
        return f"{value['label']}, at most {value['sizes']}{layout}"
    return f"{value['label'] or value['text']}{layout}"


def _some(items: Iterable[str]) -> str:
    listed = [item if len(item) <= _LONGEST_ITEM else f"{item[:_LONGEST_ITEM]}..." for item in items]
    rest = len(listed) - _SUMMARY_ITEMS
    return ", ".join(listed[:_SUMMARY_ITEMS]) + (f" and {rest} more" if rest > 0 else "")


def _table(rows: list[list[str]]) -> Iterator[str]:
    widths = [min(max(map(len, column)), 60) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
