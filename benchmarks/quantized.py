"""Models quantized with torchao's PT2E flow, beside stock ExecuTorch. Prints the table of the quantization page."""

import argparse
from functools import partial
from pathlib import Path

import torch
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import XNNPACKQuantizer, get_symmetric_quantization_config
from torch.export import ExportedProgram
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import ptec
from benchmarks import engines
from benchmarks.measure import interleaved
from benchmarks.models import CASES, Case

KINDS = {"mobilenet_v2": "static", "minilm": "dynamic"}


class _DynamicQuantizer(XNNPACKQuantizer):
    def transform_for_annotation(self, model: torch.fx.GraphModule) -> torch.fx.GraphModule:
        """The base class turns every scalar that is added into a float tensor, which breaks arithmetic on indices."""
        return model


def quantized(case: Case, dynamic: bool) -> ExportedProgram:
    quantizer = _DynamicQuantizer() if dynamic else XNNPACKQuantizer()
    quantizer.set_global(get_symmetric_quantization_config(is_per_channel=True, is_dynamic=dynamic))
    export = partial(torch.export.export, args=case.example, dynamic_shapes=case.dynamic_shapes)
    observed = prepare_pt2e(export(case.model).module(), quantizer)
    observed(*case.example)
    return export(convert_pt2e(observed))


def _stock_file(exported: ExportedProgram, path: Path) -> Path:
    if not path.exists():
        engines.lower_by_stock(exported, unfinished := path.with_suffix(".part"))
        unfinished.rename(path)
    return path


def _errors(results: list[torch.Tensor], want: torch.Tensor) -> str:
    return " / ".join(f"{float((result - want).norm() / want.norm()):.2%}" for result in results)


def compare(name: str, folder: Path) -> None:
    case = CASES[name]()
    exported = quantized(case, dynamic=KINDS[name] == "dynamic")
    eager = exported.module()
    ptec.compile(exported).save(ours := folder / f"{name}.int8.ptec.pte")
    paths = ours, _stock_file(exported, folder / f"{name}.int8.stock.pte")
    runners = [engines.load_pte(path) for path in paths]
    # The largest goes first: stock's integer mean gives wrong results for a batch larger than the first call's.
    for inputs in (case.largest, case.example):
        results, want = [run(inputs)[0] for run in runners], eager(*inputs)
        times = interleaved({str(path): partial(run, inputs) for path, run in zip(paths, runners, strict=True)})
        cells = [
            f"{name}, {KINDS[name]}",
            " x ".join(map(str, inputs[0].shape)),
            _errors(results, want),
            _errors([*results, want], case.model(*inputs)),
            " / ".join(f"{milliseconds:.1f}" for milliseconds in times.values()),
            " / ".join(f"{path.stat().st_size / 1e6:.1f}" for path in paths),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, default=Path("build/bench"), help="where stock's files are kept")
    folder = parser.parse_args().keep
    folder.mkdir(parents=True, exist_ok=True)
    engines.use_threads(1)
    print("| Model | Input | From quantized eager | From float eager | Time, ms | File, MB |")
    print("|---|---|---|---|---|---|")
    with torch.no_grad():
        for name in KINDS:
            compare(name, folder)


if __name__ == "__main__":
    main()
