"""From logits to labels with scores."""

from typing import Any

from torch import Tensor

from ptec.errors import PtecError
from ptec.hf import metadata
from ptec.hf.uses.compiled import Compiled

SHOWN = 5


def require_numbers(logits: Tensor) -> Tensor:
    if not logits.max().isfinite():
        raise PtecError("The model gave results that are not numbers. Compare it with eager by `ptec check`.")
    return logits


def scores(file: Compiled, logits: Tensor) -> Tensor:
    require_numbers(logits)
    activation = file.constant(metadata.ACTIVATION, "softmax")
    if activation == "none":
        return logits
    return logits.sigmoid() if activation == "sigmoid" else logits.softmax(-1)


def ranked(file: Compiled, logits: Tensor, names: list[str] | None = None) -> list[dict[str, Any]]:
    """All labels, the likeliest first."""
    rows = zip(names or file.constants[metadata.LABELS], scores(file, logits).tolist(), logits.tolist(), strict=False)
    found = [{"label": label, "score": score, "logit": logit} for label, score, logit in rows]
    return sorted(found, key=lambda row: -row["logit"])


def table(rows: list[dict[str, Any]], *columns: str) -> str:
    return "\n".join("  ".join([f"{row['score']:.4f}", *(str(row[name]) for name in columns)]) for row in rows)
