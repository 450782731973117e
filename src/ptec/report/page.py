"""The report as one web page that needs no network. Tables are written here, and `page.js` draws the memory plans."""

import json
from collections.abc import Sequence
from html import escape
from pathlib import Path

from ptec.notes import BufferNote, MethodNotes, Origin
from ptec.pte.model import DelegateCall, Executable, Instruction, JumpFalse, KernelCall, Method
from ptec.pte.text import printable, size_text
from ptec.report import plain
from ptec.report.description import Json, Notes, survey
from ptec.report.needs import memory_rows

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'"
_PLAN = """<figure class="plan">
<figcaption><h3>Arena {arena}</h3><span>{caption}</span>
<input type="search" placeholder="Highlight by shape, module or line" aria-label="Highlight tensors">
<button data-zoom="0.5" aria-label="Zoom in">+</button><button data-zoom="2" aria-label="Zoom out">&minus;</button>
<button data-zoom="0">Reset</button></figcaption>
<canvas role="img" aria-label="Memory plan: instructions across, offset upwards"></canvas>
<p class="hint">Scroll to zoom (Shift: time only, Alt: offset only), drag to move,
click to list an instruction's tensors.</p>
<h4></h4><div class="scroll"><table class="live"></table></div>
</figure>"""


def html(executable: Executable, notes: Notes | None = None, *, name: str = "the program") -> str:
    notes = notes or {}
    found = survey(executable, notes, name)
    description = found.description
    sections, plans = [], []
    for method, facts, buffers in zip(executable.methods, description["methods"], found.buffers, strict=True):
        own = notes.get(method.name, MethodNotes())
        plans.append(_plans(method, facts, buffers, own))
        sections.append(_method_section(facts, plans[-1]["arenas"], own))
    # With no "<" in it, nothing in the data can end the script element.
    data = json.dumps(plans, separators=(",", ":")).replace("<", "\\u003c")
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<title>{_text(name)} - ptec report</title><style>{_asset("page.css")}</style></head>
<body><h1>{_text(name)} <small>{size_text(description["size"])}</small></h1>
{"".join(sections)}
<section><h2>File</h2>{_table(plain.contents_rows(description))}</section>
<section><h2>What the runtime needs</h2><h3>Backends</h3>{_table(plain.backend_rows(description))}
<h3>Kernels</h3>{_table(plain.kernel_rows(description))}</section>
<div id="tip" hidden></div>
<script id="plans" type="application/json">{data}</script>
<script>{_asset("page.js")}</script></body></html>
"""


def _asset(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def _text(text: str) -> str:
    return escape(printable(text))


def _table(rows: Sequence[Sequence[str]]) -> str:
    cells = "".join("<tr>" + "".join(f"<td>{_text(cell)}</td>" for cell in row) + "</tr>" for row in rows)
    return f'<div class="scroll"><table>{cells}</table></div>' if rows else '<p class="hint">None</p>'


def _method_section(facts: Json, arenas: list[Json], notes: MethodNotes) -> str:
    parts = [
        f"<h2>{_text(facts['name'])} <small>{plain.calls_text(facts)}</small></h2>",
        _table(plain.method_rows(facts) + memory_rows(facts)),
    ]
    parts += [_PLAN.format(arena=arena["id"], caption=plain.arena_text(arena)) for arena in arenas]
    if facts["tilings"]:
        parts += [f"<h3>{plain.tilings_text(facts).capitalize()}</h3>", _table(plain.tiling_rows(facts))]
    if notes.layers:
        rows = [[x.origin.module or str(x.origin), x.form, size_text(x.size), f"{x.error:.1%}"] for x in notes.layers]
        parts += ["<h3>Quantized layers</h3>", _table([["Layer", "Weights", "Size", "Error"], *rows])]
    if facts["fallbacks"]:
        parts += ["<h3>Outside the delegate</h3>", _table(plain.fallback_rows(facts))]
    return f"<section>{''.join(parts)}</section>"


def _plans(method: Method, facts: Json, buffers: list[BufferNote], notes: MethodNotes) -> Json:
    """What the script draws. Each text is stored once, and referred to by its index."""
    texts: dict[str, int] = {}

    def indices(*items: str) -> list[int]:
        return [texts.setdefault(item, len(texts)) for item in items]

    def origin(place: Origin) -> list[int]:
        return indices(place.module, f"{place.line}  {place.code}".strip())

    rows: dict[int, list[list[int]]] = {}
    for buffer in buffers:
        row = [buffer.start, buffer.end, buffer.offset, buffer.size, *indices(buffer.label), *origin(buffer.origin)]
        rows.setdefault(buffer.arena, []).append(row)
    instructions = indices(*(_instruction_text(method, instruction) for instruction in method.instructions))
    return {
        "arenas": [{**arena, "buffers": rows[arena["id"]]} for arena in facts["arenas"] if arena["id"] in rows],
        "instructions": instructions,
        "origins": list(map(origin, notes.origins)),
        "texts": list(texts),
    }


def _instruction_text(method: Method, instruction: Instruction) -> str:
    match instruction:
        case KernelCall(operator, _):
            return operator
        case DelegateCall(index, _):
            return method.delegates[index].backend
        case JumpFalse(_, destination):
            return f"jump to {destination} if false"
    return type(instruction).__name__
