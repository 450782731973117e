"""Reports as data, as text, and as a page in a real browser."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

from ptec import report
from ptec.errors import BadFileError
from ptec.notes import BufferNote, Fallback, MethodNotes, Origin
from ptec.pte import external, reader
from ptec.pte.model import Executable, JumpFalse, KernelCall, Method
from tests.pte.samples import accumulator, chain, encode, everything, planned, relu

HOSTILE = '</script><!--<script><img src=x onerror="document.title=1">\x1b[2J&amp;'
ORIGIN = Origin("encoder.norm", "model.py:12", "x = self.norm(x)")


def notes(label="float32[batch, 4]", origin=ORIGIN):
    buffers = [BufferNote(1, 0, 16, 0, 1, label, origin), BufferNote(1, 16, 16, 0, 2, "float32[4]", Origin())]
    fallbacks = [Fallback("layer_norm", "no kernel for float64", origin)] * 2
    return MethodNotes([f"x: {label}"], ["float32[4]"], buffers, [32, 16], fallbacks, origins=[origin, origin])


def test_a_description_adds_up():
    encoded = encode(everything())
    description = report.describe(reader.from_bytes(encoded))
    assert json.loads(json.dumps(description)) == description == report.describe(everything())
    assert sum(description["contents"].values()) == description["size"] == len(encoded)
    assert description["contents"]["constants"] == description["contents"]["initial_state"] == 16
    assert description["contents"]["delegate_weights"] == 0  # It is the constant.
    assert [backend["name"] for backend in description["backends"]] == ["Other", "XnnpackBackend"]
    assert description["kernels"][0] == {"name": "aten::cat.out", "calls": 1, "library": "portable", "since": "1.4"}
    assert description["methods"][0]["inputs"][0]["text"] == "float32[4] (upper bound)"
    assert description["external_weights"] == 1
    assert report.describe(external.split(everything())[0])["external_weights"] == 3


def arena(values, instructions, outputs):
    method = Method("forward", values, [0], outputs, instructions, arenas=[256])
    (found,) = report.describe(Executable([method]))["methods"][0]["arenas"]
    return found["lower_bound"], found["peak_instruction"]


def test_the_lower_bound_counts_each_needed_byte_once():
    apart = [planned(0), planned(16), planned(32), planned(48, size=8), True]
    assert arena(apart, [relu(0, 1), relu(1, 2), relu(2, 3)], [3]) == (48, 2)
    assert arena(apart, [relu(0, 1), relu(1, 2), relu(2, 3), JumpFalse(4, 0)], [3]) == (64, 2)
    assert arena([planned(0), planned(0), planned(0)], [relu(0, 1), relu(1, 2)], [2]) == (16, 0)
    joined = [planned(0), planned(16), planned(32), planned(16, size=8), planned(64, size=8)]
    assert arena(joined, [relu(0, 1), relu(0, 2), relu(3, 4)], [4]) == (64, 2)
    half_updated = [planned(0, size=8), planned(0), planned(0), planned(0, size=8), planned(32, size=8)]
    assert arena(half_updated, [relu(1, 2), relu(3, 4)], [4]) == (64, 1)


def test_scratch_memory_does_not_keep_its_earlier_contents_alive():
    values = [planned(0, size=8), planned(32), planned(48), planned(64, size=1), planned(0, size=8), None, False]
    put = KernelCall("aten::index_put_", (4, 5, 3, 6, 4))
    assert arena(values, [relu(0, 1), relu(1, 2), relu(2, 3), put], [4]) == (48, 0)


def test_text_and_summary_use_the_notes():
    assert report.summary(accumulator(), {"forward": notes()}).splitlines()[1:] == [
        "  forward(x: float32[batch, 4]) -> float32[4]",
        "    2 instructions, 0 delegate calls, 2 kernel calls",
        "    arena 1: 32 B, lower bound 32 B (1.00x)",
        "    arena 2: 16 B, lower bound 16 B (1.00x)",
        "    outside the delegate: layer_norm x2",
    ]
    text = report.text(accumulator(), {"forward": notes()}, name="a.pte")
    assert text.startswith("a.pte: ")
    assert "layer_norm  x2  no kernel for float64  in encoder.norm at model.py:12" in text


def test_names_cannot_control_a_terminal():
    executable = Executable([Method(HOSTILE, [HOSTILE], [], [0])])
    for shown in report.text(executable, name=HOSTILE), report.summary(executable):
        assert "\\x1b[2J" in shown
        assert "\x1b" not in shown


def test_a_broken_structure_is_refused():
    with pytest.raises(BadFileError, match="a.pte: it is corrupted .*value 3"):
        report.describe(Executable([Method("forward", outputs=[3])]), name="a.pte")


_DRIVER = """<script>
const canvas = document.querySelector("canvas"), result = {};
function send(kind, x, y, more) {
  const box = canvas.getBoundingClientRect();
  const place = {clientX: box.left + 78 + x * (box.width - 90), clientY: box.bottom - 24 - y * (box.height - 46)};
  canvas.dispatchEvent(new (kind === "wheel" ? WheelEvent : PointerEvent)(kind, {...place, ...more}));
}
const hover = (x, y) => (send("pointermove", x, y), document.getElementById("tip").textContent);
const heading = () => document.querySelector("h4").textContent;
const click = (x) => (send("pointerdown", x, 0.5), send("pointerup", x, 0.5), heading());
const pixels = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data;
result.painted = pixels.filter((value, index) => index % 4 === 3 && value).length / (pixels.length / 4);
result.peak = heading();
result.listed = document.querySelector("table.live").textContent;
result.tip = hover(0.25, 0.25);
result.before = click(0.9);
for (let i = 0; i < 20; i++) send("wheel", 0.5, 0.5, {deltaY: -100});
result.zoomed = click(0.9);
send("pointerdown", 0.9, 0.5); send("pointermove", 0.4, 0.5, {buttons: 1}); send("pointerup", 0.4, 0.5);
result.dragged = click(0.4);
document.querySelector("[data-zoom='0']").click();
result.reset = click(0.9);
result.title = document.title;
result.elements = document.querySelectorAll("img, script").length;
document.body.replaceChildren(JSON.stringify(result));
</script></body>"""


def browse(page, folder):
    """What a user sees who hovers, clicks, zooms and drags."""
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if browser is None:
        pytest.skip("needs Chromium on PATH")
    (folder / "page.html").write_text(page.replace("</body>", _DRIVER), encoding="utf-8")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --window-size=1200,900 --dump-dom"
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags += " --no-sandbox"
    command = [browser, *flags.split(), f"--user-data-dir={folder / 'profile'}", (folder / "page.html").as_uri()]
    shown = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=120).stdout
    return json.loads(html.unescape(re.search("<body>(.*)</body>", shown, re.DOTALL)[1]))


def test_the_page_shows_origins_and_keeps_names_as_text(tmp_path):
    executable = accumulator()
    executable.methods[0].name = HOSTILE
    known = {HOSTILE: notes(HOSTILE, Origin(f"module {HOSTILE}", "model.py:12", HOSTILE))}
    page = report.html(executable, known, name=HOSTILE)
    assert "no kernel for float64" in page
    assert not re.search(r"https?:|url\(|@import", page)
    seen = browse(page, tmp_path)
    assert seen["tip"].splitlines()[:3] == [HOSTILE, f"module {HOSTILE}", f"model.py:12  {HOSTILE}"]
    assert seen["peak"].startswith("32 B live at the peak, instruction 0")
    assert HOSTILE in seen["listed"]
    assert seen["title"].startswith("</script>")
    assert seen["elements"] == 3  # The data, the page's script and the driver.


def test_the_page_zooms_with_10000_tensors(tmp_path):
    seen = browse(report.html(chain(10_000)), tmp_path)
    before, zoomed, dragged, reset = (
        int(re.search(r"instruction (\d+)", seen[key])[1]) for key in ("before", "zoomed", "dragged", "reset")
    )
    assert seen["painted"] > 0.2
    assert re.match(r"value \d+: float32\[\d+\]", seen["tip"])
    assert abs(before - 9000) < 20
    assert reset == before
    assert 5030 < zoomed < 5060
    assert abs(dragged - zoomed) <= 1
