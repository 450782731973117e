"""Tokens per second of SmolLM2-135M, beside ExecuTorch's own recipe with its custom SDPA and cache operators.

    python -m benchmarks.language [--keep FOLDER]

One thread, CPU time, medians of calls that take turns between the files. Stock takes minutes to build each of its
files, so FOLDER keeps them between runs.
"""

import argparse
import multiprocessing
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import ptec
from benchmarks import language_stock
from ptec import hf
from ptec.hf.generation import LanguageModel
from ptec.hf.language import CHUNK_LENGTH
from ptec.runtime.session import bindings

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_LENGTH = 2048
NEAR, FAR = 20, 1920
STEPS = 40

Builder = Callable[[str, Path, int, int, str | None], None]


def build_ours(name: str, path: Path, max_length: int, _chunk: int, quantize: str | None) -> None:
    source = hf.load(name, max_length=max_length)
    ptec.compile(source.methods, constant_methods=source.constant_methods, quantize=quantize).save(path)


def _children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def build(builder: Builder, path: Path, max_length: int, quantize: str | None, reuse: bool = False) -> float:
    """The CPU seconds from the model's name to its file, in a new process."""
    record = path.with_suffix(".seconds")
    if not (reuse and record.exists()):
        before = _children_seconds()
        arguments = (MODEL, path, max_length, CHUNK_LENGTH, quantize)
        process = multiprocessing.get_context("spawn").Process(target=builder, args=arguments)
        process.start()
        process.join()
        if process.exitcode:
            raise SystemExit(f"Building {path} failed.")
        record.write_text(str(_children_seconds() - before))
    return float(record.read_text())


def rates(models: list[LanguageModel], length: int, start: int, repeats: int) -> list[float]:
    """Tokens per second of each model, on `length` tokens from the position `start`."""
    samples: list[list[float]] = [[] for _ in models]
    for _ in range(repeats):
        for model, own in zip(models, samples, strict=True):
            began = time.process_time()
            model.logits(list(range(100, 100 + length)), start)
            own.append(time.process_time() - began)
    return [length / statistics.median(own) for own in samples]


def compare_compilers(folder: Path) -> None:
    rows, paths = [], []
    for quantize in (None, "8da4w"):
        for compiler, builder in (("ptec", build_ours), ("stock", language_stock.build)):
            paths.append(path := folder / f"{compiler}.{quantize or 'float32'}.pte")
            seconds = build(builder, path, MAX_LENGTH, quantize, reuse=compiler == "stock")
            rows.append(f"| {quantize or 'float32'} | {compiler} | {seconds:.0f} | {path.stat().st_size / 1e6:.0f} |")
    models = [LanguageModel(path) for path in paths]
    calls = [(CHUNK_LENGTH, 0, 5), (FAR, 0, 1), (1, NEAR, STEPS), (1, FAR, STEPS)]
    columns = [rates(models, *call) for call in calls]
    titles = f"Prefill {CHUNK_LENGTH} | Prefill {FAR} | Decode at {NEAR} | Decode at {FAR}"
    print(f"| Weights | Compiler | Build (s) | File (MB) | {titles} |\n{'|---' * 8}|")
    for row, *figures in zip(rows, *columns, strict=True):
        print(row, *(f"{figure:.1f} |" for figure in figures), flush=True)


def compare_lengths(folder: Path) -> None:
    """With 8da4w, where a step is cheapest and any cost of the cache's size would show most."""
    paths = {length: folder / f"ptec.{length}.pte" for length in (256, 4096)}
    for length, path in paths.items():
        build(build_ours, path, length, "8da4w")
    short, long = rates([LanguageModel(path) for path in paths.values()], 1, NEAR, 3 * STEPS)
    print(f"\nA step at position {NEAR} costs {short / long:.2f}x as much with a maximum length of 4096 as with 256.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--keep", type=Path, metavar="FOLDER")
    options = parser.parse_args()
    bindings()._unsafe_reset_threadpool(1)
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        compare_compilers(folder)
        compare_lengths(folder)


if __name__ == "__main__":
    main()
