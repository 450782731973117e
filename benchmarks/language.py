"""Tokens per second of SmolLM2-135M, beside ExecuTorch's own recipe with its custom SDPA and cache operators.

    python -m benchmarks.language [--keep FOLDER]

One thread, CPU time, medians of calls that take turns between the files. Stock takes minutes to build each of its
files, so FOLDER (build/bench) keeps them between runs.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import ptec
from benchmarks import engines, language_stock, measure
from ptec import hf
from ptec.hf.generation import LanguageModel
from ptec.hf.tasks.language import CHUNK_LENGTH

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_LENGTH = 2048
NEAR, FAR = 20, 1024

Builder = Callable[[str, Path, int, int, str | None], None]


def build_ours(name: str, path: Path, max_length: int, _chunk: int, quantize: str | None) -> None:
    ptec.compile(hf.load(name, max_length=max_length), quantize=quantize).save(path)


def _timed(builder: Builder, path: Path, max_length: int, quantize: str | None) -> float:
    builder(MODEL, path, max_length, CHUNK_LENGTH, quantize)
    return measure.cpu_seconds()


def build(builder: Builder, path: Path, max_length: int, quantize: str | None, reuse: bool = False) -> float:
    """The CPU seconds from the start of a new process to the file."""
    record = path.with_suffix(".seconds")
    if not (reuse and record.exists() and path.exists()):
        record.write_text(str(measure.isolated(_timed, builder, path, max_length, quantize)))
    return float(record.read_text())


def rates(models: dict[str, LanguageModel], length: int, start: int) -> dict[str, float]:
    """Tokens per second of each model, on `length` tokens from the position `start`."""
    calls = {name: partial(model.logits, list(range(100, 100 + length)), start) for name, model in models.items()}
    return {name: 1e3 * length / milliseconds for name, milliseconds in measure.interleaved(calls).items()}


def compare_compilers(folder: Path) -> None:
    models = {}
    for quantize in (None, "8da4w"):
        for compiler, builder in (("ptec", build_ours), ("stock", language_stock.build)):
            path = folder / f"smollm2.{compiler}.{quantize or 'float32'}.pte"
            seconds = build(builder, path, MAX_LENGTH, quantize, reuse=compiler == "stock")
            row = f"| {quantize or 'float32'} | {compiler} | {seconds:.0f} | {path.stat().st_size / 1e6:.0f} |"
            models[row] = LanguageModel(path)
            models[row].logits(list(range(FAR)), 0)
    columns = {
        "Prefill at 0": rates(models, CHUNK_LENGTH, 0),
        f"Prefill at {FAR}": rates(models, CHUNK_LENGTH, FAR),
        f"Decode at {NEAR}": rates(models, 1, NEAR),
        f"Decode at {FAR}": rates(models, 1, FAR),
    }
    print(f"| Weights | Compiler | Build (s) | File (MB) | {' | '.join(columns)} |\n{'|---' * 8}|")
    for row in models:
        print(row, *(f"{column[row]:.0f} |" for column in columns.values()), flush=True)


def compare_lengths(folder: Path) -> None:
    """With 8da4w, where a step is cheapest and any cost of the cache's size would show most."""
    models = {}
    for length in (256, 4096):
        build(build_ours, path := folder / f"smollm2.ptec.{length}.pte", length, "8da4w")
        models[path.name] = LanguageModel(path)
    short, long = rates(models, 1, NEAR).values()
    print(f"\nA step at position {NEAR} costs {short / long:.2f}x as much with a maximum length of 4096 as with 256.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--keep", type=Path, default=Path("build/bench"), metavar="FOLDER")
    folder = parser.parse_args().keep
    folder.mkdir(parents=True, exist_ok=True)
    engines.use_threads(1)
    compare_compilers(folder)
    compare_lengths(folder)


if __name__ == "__main__":
    main()
