"""What quantizing cost: the real file beside the float model, on samples that calibration did not see."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ptec.api.model import Sample
from ptec.api.samples import calls_of
from ptec.ir import Function
from ptec.pte.text import count_text
from ptec.quantization.links import with_links
from ptec.quantization.tape import Methods, Tape
from ptec.runtime.session import Session


@dataclass
class Cost:
    scores: str | None  # What the model says its first output scores.
    samples: int = 0
    rows: int = 0  # Of logits.
    equal: int = 0
    divergence: float = 0.0
    squared_error: float = 0.0
    squared_norm: float = 0.0
    others: int = 0  # Elements that are not floats.
    others_equal: int = 0

    def _add_logits(self, got: Tensor, want: Tensor) -> None:
        got, want = (x[..., : want.shape[-1]].reshape(-1, want.shape[-1]).float().log_softmax(-1) for x in (got, want))
        self.rows += len(want)
        self.equal += int((got.argmax(-1) == want.argmax(-1)).sum())
        self.divergence += float((want.exp() * (want - got)).where(want > -torch.inf, 0).sum())

    def add(self, got: Sequence[Tensor], want: Sequence[Tensor]) -> None:
        if self.scores and want and want[0].ndim and got[0].shape[:-1] == want[0].shape[:-1]:
            self._add_logits(got[0], want[0])
        for ours, theirs in zip(got, want, strict=False):
            if not theirs.is_floating_point() or ours.shape != theirs.shape:
                self.others += theirs.numel()
                self.others_equal += int((ours == theirs).sum()) if ours.shape == theirs.shape else 0
            else:
                is_finite = theirs.isfinite()
                self.squared_error += float((ours.double() - theirs).where(is_finite, 0).square().sum())
                self.squared_norm += float(theirs.double().where(is_finite, 0).square().sum())

    def __str__(self) -> str:
        if self.scores == "tokens" and self.rows:
            figures = f"KL {self.divergence / self.rows:.4f}, the same token at {self.equal / self.rows:.1%}"
            return f"Against float, on {count_text(self.rows, 'held-out token')}: {figures}"
        parts = [f"the same label at {self.equal / self.rows:.1%}"] if self.rows else []
        if self.squared_norm:
            parts.append(f"a relative error of {(self.squared_error / self.squared_norm) ** 0.5:.2%}")
        if self.others:
            parts.append(f"{self.others_equal / self.others:.1%} of the other results equal")
        return f"Against float, on {count_text(self.samples, 'held-out sample')}: {', '.join(parts) or 'no results'}"


def _compare(cost: Cost, session: Session, methods: Methods, sample: Sample) -> None:
    """The float model gives the outputs of a sample that came with none."""
    calls, wanted = calls_of(sample), [trial.outputs for trial in sample]
    if not any(wanted):
        calls = with_links(calls, wanted := Tape(methods, calls, {}).outputs())
    results: list[list[Tensor]] = []
    for trial, call, want in zip(sample, calls, wanted, strict=True):
        passed = {position: results[at][index] for position, (at, index) in call.links.items()}
        tensors = (passed.get(position, x).clone() for position, x in enumerate(call.tensors))
        got = session.call(call.method, [next(tensors) if isinstance(x, Tensor) else x for x in trial.inputs])
        results.append([x.clone() for x in got if isinstance(x, Tensor)])
        if not cost.scores or call.method == calls[-1].method:
            cost.add(results[-1], want)


def measure(
    open_file: Callable[[], Session],
    functions: Sequence[Function],
    samples: Sequence[Sample],
    scores: str | None,
    show: Callable[[str], None],
) -> Cost:
    """`functions` are those of the float model."""
    cost, session = Cost(scores, len(samples)), None
    methods = Methods(functions)
    has_state = any(function.states for function in functions)
    for count, sample in enumerate(samples, 1):
        show(f"Measuring the error: sample {count} of {len(samples)}")
        if session is None or has_state:
            session = None  # So that two are never in memory.
            session = open_file()
        _compare(cost, session, methods, sample)
    return cost
