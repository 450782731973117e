"""The chart on the performance page."""

from pathlib import Path

from benchmarks.engines import LABELS

Figures = dict[str, dict[str, dict[str, float]]]  # By model, engine and name.

_COLOURS = {"ptec": "#1b6ec2", "stock": "#d9822b", "onnx": "#6b7280", "eager": "#c4c9d1"}
_PANELS = {"largest 1": "Latency on one thread", "memory": "Working memory"}


def draw(figures: Figures, path: Path) -> None:
    from matplotlib.figure import Figure

    chart = Figure(figsize=(10, 1.2 + 0.62 * len(figures)), layout="constrained")
    for axes, (key, title) in zip(chart.subplots(1, 2, sharey=True), _PANELS.items(), strict=True):
        for place, (engine, colour) in enumerate(_COLOURS.items()):
            ratios = {
                row + place / 5: model[engine][key] / model["ptec"][key]
                for row, model in enumerate(figures.values())
                if key in model.get(engine, {})
            }
            bars = axes.barh(list(ratios), list(ratios.values()), height=0.19, color=colour, label=LABELS[engine])
            axes.bar_label(bars, fmt="%.2f", fontsize=7, padding=2)
        axes.set_title(f"{title}, as a multiple of ptec's (less is better)", fontsize=10)
        axes.set_yticks([row + 0.3 for row in range(len(figures))], list(figures))
        axes.spines[["top", "right"]].set_visible(False)
    chart.axes[0].invert_yaxis()
    chart.legend(*chart.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    chart.savefig(path, dpi=110)
