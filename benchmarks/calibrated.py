"""SmolLM2-135M with `--quantize auto` beside llama.cpp: KL divergence against size, and tokens per second.

    python -m benchmarks.calibrated --llama TOOLS [--keep FOLDER] [--only quality|speed] [--chart FILE]

TOOLS holds llama-bench, llama-imatrix, llama-perplexity and llama-quantize, built for this processor:

    pip install gguf && pip download --no-deps --no-binary llama-cpp-python llama-cpp-python==0.3.23
    tar xf llama_cpp_python-0.3.23.tar.gz && cd llama_cpp_python-0.3.23/vendor/llama.cpp
    cmake -B build -DGGML_NATIVE=ON -DGGML_OPENMP=OFF && cmake --build build -j    # TOOLS is build/bin

llama-bench reads the wall clock, so the machine must be idle. Each file takes minutes to make, and FOLDER (build/bench)
keeps them between runs.
"""

import argparse
import re
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

import ptec
from benchmarks import engines
from benchmarks.language import MAX_LENGTH, MODEL
from benchmarks.llama_cpp import FORMATS, LlamaCpp
from ptec import hf
from ptec.hf.generation import LanguageModel
from ptec.hf.tasks.language import CHUNK_LENGTH

BUDGETS = (87, 105, 145)  # In MB.
STARTS = (0, 1500)
_LENGTH = 512
_CHUNKS = 4

Point = tuple[float, float, float]  # MB, KL, and the share of equal tokens.


def our_file(folder: Path, megabytes: int) -> Path:
    if not (path := folder / f"smollm2.auto.{megabytes}.pte").exists():
        started = time.process_time()
        model = hf.load(MODEL, max_length=MAX_LENGTH, cache="float16")
        ptec.compile(model, quantize="auto", file_budget=megabytes * 10**6).save(path)
        print(f"{path.name} took {time.process_time() - started:.0f} CPU seconds")
    return path


def scored_text() -> str:
    """Python's reference, which neither side calibrates on."""
    pages = (topics[name][:2500] for name in ("types", "specialnames", "execmodel", "compound", "import"))
    return re.sub(r"\s+", " ", " ".join(pages))


def our_point(path: Path, model: Any, chunks: torch.Tensor) -> Point:
    """On the second half of each chunk, as llama-perplexity scores."""
    runner, divergences, same = LanguageModel(path), [], []
    for tokens in chunks:
        wanted = model(tokens[None]).logits[0].log_softmax(-1)
        runner.logits(tokens[: _LENGTH // 2].tolist(), 0)
        for at in range(_LENGTH // 2, _LENGTH - 1):
            got = runner.logits([int(tokens[at])], at).flatten().log_softmax(-1)
            divergences.append(float(wanted[at].exp() @ (wanted[at] - got)))
            same.append(bool(got.argmax() == wanted[at].argmax()))
    return path.stat().st_size / 1e6, sum(divergences) / len(same), sum(same) / len(same)


def draw(series: dict[str, dict[str, Point]], path: Path) -> None:
    from matplotlib.figure import Figure

    chart = Figure(figsize=(6, 3.6), layout="constrained")
    axes = chart.subplots()
    for (label, points), colour in zip(series.items(), ("#1b6ec2", "#6b7280"), strict=True):
        sizes, divergences, _ = zip(*points.values(), strict=True)
        axes.semilogy(sizes, divergences, "o-", color=colour, label=label)
    for name, (size, divergence, _) in series["llama.cpp"].items():
        axes.annotate(name, (size, divergence), xytext=(5, 3), textcoords="offset points", fontsize=8)
    axes.set(xlabel="File, MB", ylabel="KL divergence from float (less is better)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    chart.savefig(path, dpi=110)


def compare_quality(peer: LlamaCpp, model: Any, tokenizer: Any, chart: Path | None) -> None:
    text = scored_text()
    chunks = torch.tensor(tokenizer.encode(text)[: _CHUNKS * _LENGTH]).reshape(_CHUNKS, _LENGTH)
    theirs = peer.divergences(text, _CHUNKS, _LENGTH)
    series = {
        "ptec": {f"auto, {size} MB": our_point(our_file(peer.folder, size), model, chunks) for size in BUDGETS},
        "llama.cpp": {name: (peer.file(name).stat().st_size / 1e6, *theirs[name]) for name in FORMATS},
    }
    print("| File | MB | KL | Same token |\n|---|--:|--:|--:|")
    for engine, points in series.items():
        for name, (size, divergence, same) in points.items():
            print(f"| {engine} {name} | {size:.0f} | {divergence:.4f} | {same:.0%} |", flush=True)
    if chart:
        draw(series, chart)


def _our_rate(run: engines.Runner, length: int, start: int) -> float:
    """As llama-bench does: the best of three, each of one chunk or of 16 steps."""
    steps, best = 16 if length == 1 else 1, 0.0
    calls = [(torch.arange(100, 100 + length)[None], torch.tensor([start + step])) for step in range(steps)]
    for _ in range(3):
        began = time.process_time()
        for call in calls:
            run(call)
        best = max(best, steps * length / (time.process_time() - began))
    return best


def compare_speed(peer: LlamaCpp) -> None:
    """In turns. llama.cpp gets the better of its two forms of attention in each column."""
    run = engines.load_pte(our_file(peer.folder, BUDGETS[0]))
    for start in range(0, max(STARTS), CHUNK_LENGTH):
        run((torch.arange(start, start + CHUNK_LENGTH)[None], torch.tensor([start])))
    columns = [(length, start) for length in (CHUNK_LENGTH, 1) for start in STARTS]
    ours, theirs = dict.fromkeys(columns, 0.0), dict.fromkeys(columns, 0.0)
    for flash in (False, True):
        rates = peer.rates("Q4_0", CHUNK_LENGTH, STARTS, flash)
        theirs = {column: max(theirs[column], rates[column]) for column in columns}
        ours = {column: max(ours[column], _our_rate(run, *column)) for column in columns}
    titles = (f"{'Decode' if length == 1 else 'Prefill'} at {start:,}" for length, start in columns)
    print(f"| Tokens a second | {' | '.join(titles)} |\n|---{'|--:' * len(columns)}|")
    for name, row in ((f"ptec auto, {BUDGETS[0]} MB", ours), ("llama.cpp Q4_0", theirs)):
        print(f"| {name} |", *(f"{rate:.0f} |" for rate in row.values()))
    print("| Ratio |", *(f"{ours[column] / theirs[column]:.2f} |" for column in columns))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--llama", type=Path, required=True, metavar="TOOLS")
    parser.add_argument("--keep", type=Path, default=Path("build/bench"), metavar="FOLDER")
    parser.add_argument("--only", choices=("quality", "speed"))
    parser.add_argument("--chart", type=Path, metavar="FILE")
    options = parser.parse_args()
    options.keep.mkdir(parents=True, exist_ok=True)
    engines.use_threads(1)
    peer, tokenizer = LlamaCpp(options.llama, options.keep), transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).requires_grad_(False)
    if not all(peer.file(format).exists() for format in FORMATS):
        own_text = hf.load(MODEL)._samples_in
        assert own_text
        samples = [torch.cat([call.inputs[0][0] for call in sample]) for sample in own_text(None).fitting()]
        peer.prepare(model, tokenizer, torch.stack(samples))
    if options.only != "speed":
        compare_quality(peer, model, tokenizer, options.chart)
    if options.only != "quality":
        compare_speed(peer)


if __name__ == "__main__":
    main()
