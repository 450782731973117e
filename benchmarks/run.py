"""ptec beside stock ExecuTorch, ONNX Runtime and PyTorch eager. Prints the tables of the performance page."""

import argparse
import json
from functools import partial
from pathlib import Path

import torch

from benchmarks import chart, engines
from benchmarks.engines import LABELS
from benchmarks.measure import added_heap_bytes, forked, interleaved
from benchmarks.models import CASES
from ptec.pte import reader

_IMPORTS = ["benchmarks.engines", "executorch.runtime", "ptec.api.compiler", "transformers.modeling_utils"]
isolated = partial(forked, _IMPORTS)

_COLUMNS = {
    "lower": "Lowering, s",
    "example 1": "Example, ms",
    "largest 1": "Largest, ms",
    "largest 2": "Largest, 2 threads, ms",
    "memory": "Memory, MB",
    "file": "File, MB",
}


def _latencies(name: str, paths: dict[str, Path], threads: int) -> dict[str, dict[str, float]]:
    engines.use_threads(threads)
    case = CASES[name]()
    runners = {engine: engines.load(engine, path, case) for engine, path in paths.items()}
    shapes = {"example": case.example} if threads == 1 and case.example is not case.largest else {}
    results = {}
    for shape, inputs in (shapes | {"largest": case.largest}).items():
        static = {"stock"} if shape == "largest" and engines.is_recurrent(case) else set()
        calls = {engine: partial(run, inputs) for engine, run in runners.items() if engine not in static}
        with torch.no_grad():
            results[f"{shape} {threads}"] = interleaved(calls, threads, pick=min)
    return results


def _memory(engine: str, path: Path, inputs_path: Path) -> dict[str, float]:
    engines.use_threads(1)
    inputs, run = torch.load(inputs_path), engines.load(engine, path)
    arenas = 0 if engine == "onnx" else sum(reader.read(path).methods[0].arenas)
    return {"memory": (arenas + added_heap_bytes(partial(run, inputs))) / 1e6}


def _eager_memory(name: str, inputs_path: Path) -> tuple[dict[str, float], bool]:
    """Also keeps the largest inputs for the other engines, and tells whether stock can take them."""
    engines.use_threads(1)
    case = CASES[name]()
    torch.save(case.largest, inputs_path)
    with torch.no_grad():
        return {"memory": added_heap_bytes(partial(case.model, *case.largest)) / 1e6}, not engines.is_recurrent(case)


def measure(name: str, folder: Path, most_threads: int, with_stock: bool) -> dict[str, dict[str, float]]:
    chosen = [engine for engine in LABELS if engine != "stock-eager" or name == "minilm"]
    chosen = [engine for engine in chosen if with_stock or not engine.startswith("stock")]
    paths = {engine: folder / f"{name}.{engine}{'' if engine == 'onnx' else '.pte'}" for engine in chosen}
    figures: dict[str, dict[str, float]] = {engine: {} for engine in chosen}
    figures["eager"], suits_stock = isolated(_eager_memory, name, inputs_path := folder / f"{name}.inputs")
    for engine in chosen[:-1]:
        record = folder / f"{name}.{engine}.json"
        if engine == "ptec" or not record.exists():
            record.write_text(json.dumps(isolated(engines.build, name, engine, paths[engine])))
        figures[engine] = json.loads(record.read_text())
        if suits_stock or engine != "stock":
            figures[engine] |= isolated(_memory, engine, paths[engine], inputs_path)
    for threads in range(1, most_threads + 1):
        for column, times in isolated(_latencies, name, paths, threads).items():
            for engine, time in times.items():
                figures[engine][column] = time
    return figures


def _cell(value: float | None) -> str:
    return "" if value is None else f"{value:.0f}" if value >= 100 else f"{value:.1f}" if value >= 1 else f"{value:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="MODEL", help=f"any of {', '.join(CASES)} (default: all)")
    parser.add_argument("--keep", type=Path, default=Path("build/bench"), help="keeps the other engines' files")
    parser.add_argument("--threads", type=int, choices=(1, 2), default=2, help="1 on a busy machine")
    parser.add_argument("--no-stock", action="store_true", help="its exports take most of the time")
    options = parser.parse_args()
    if unknown := set(options.names) - set(CASES):
        parser.error(f"there is no model {min(unknown)}")
    options.keep.mkdir(parents=True, exist_ok=True)
    print(f"| Model | Engine | {' | '.join(_COLUMNS.values())} |\n|---|---|{'--:|' * len(_COLUMNS)}")
    figures = {}
    for name in options.names or CASES:
        figures[name] = measure(name, options.keep, options.threads, not options.no_stock)
        for engine, row in figures[name].items():
            cells = [name if engine == "ptec" else "", LABELS[engine], *(_cell(row.get(key)) for key in _COLUMNS)]
            print(f"| {' | '.join(cells)} |", flush=True)
        (options.keep / "figures.json").write_text(json.dumps(figures))
    chart.draw(figures, options.keep / "performance.png")


if __name__ == "__main__":
    main()
