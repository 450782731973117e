"""What quantizing cost: the real file beside the float model, on samples that calibration did not see."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ptec.api.model import Sample
from ptec.api.samples import calls_of
from ptec.ir import Function
from ptec.pte.text import count_text
from ptec.quantization import fills
from ptec.quantization.links import with_links
from ptec.quantization.tape import Methods, Tape
from ptec.runtime.session import Session

_RUINOUS = 1 / 3


@dataclass
class _Squares:
    """Over one float output: for each octave, the count of its numbers, their squared error and their squared norm."""

    sums: Tensor = field(default_factory=lambda: torch.zeros((), dtype=torch.float64))

    def add(self, got: Tensor, want: Tensor) -> None:
        is_finite = want.isfinite()
        got, want = got[is_finite].double(), want[is_finite].double()
        amounts = torch.ones_like(want), (got - want).square().nan_to_num(math.inf, math.inf), want.square()
        self.sums = self.sums + fills.by_octave(want, torch.stack(amounts))

    @property
    def error(self) -> float | None:
        """A mask's fill is measured apart, or it would hide every other error."""
        parts = (x.sum(1).tolist() for x in self.sums.tensor_split([fills.first_octave(self.sums[0]) or 0], 1))
        return max((math.sqrt(error / norm) for _, error, norm in parts if norm), default=None)


@dataclass
class Cost:
    scores: str | None  # What the model says its first output scores.
    samples: int = 0
    rows: int = 0  # Of logits.
    equal: int = 0
    divergence: float = 0.0
    floats: dict[tuple[str, int], _Squares] = field(default_factory=dict)  # By method and position.
    others: int = 0  # Elements that are not floats.
    others_equal: int = 0
    uncalled: Sequence[str] = ()  # The methods with weights that no sample calls.

    def _add_logits(self, got: Tensor, want: Tensor) -> None:
        got, want = (x[..., : want.shape[-1]].reshape(-1, want.shape[-1]).float().log_softmax(-1) for x in (got, want))
        self.rows += len(want)
        self.equal += int((got.argmax(-1) == want.argmax(-1)).sum())
        self.divergence += float((want.exp() * (want - got)).where(want > -torch.inf, 0).sum())

    def add(self, method: str, got: Sequence[Tensor], want: Sequence[Tensor]) -> None:
        if self.scores and want and want[0].ndim and got[0].shape[:-1] == want[0].shape[:-1]:
            self._add_logits(got[0], want[0])
        for position, (ours, theirs) in enumerate(zip(got, want, strict=False)):
            if not theirs.is_floating_point() or ours.shape != theirs.shape:
                self.others += theirs.numel()
                self.others_equal += int((ours == theirs).sum()) if ours.shape == theirs.shape else 0
            else:
                self.floats.setdefault((method, position), _Squares()).add(ours, theirs)

    @property
    def _errors(self) -> list[float]:
        """Each output has its own, or a loud one would hide the others."""
        return [error for sums in self.floats.values() if (error := sums.error) is not None]

    @property
    def is_ruinous(self) -> bool:
        """Logits of tokens may all move together and do no harm."""
        if self.scores == "tokens":
            return not math.isfinite(self.divergence)
        return max(self._errors, default=0) > _RUINOUS

    def __str__(self) -> str:
        return self._figures() + (f". No held-out sample calls {', '.join(self.uncalled)}" if self.uncalled else "")

    def _figures(self) -> str:
        if self.scores == "tokens" and self.rows:
            figures = f"KL {self.divergence / self.rows:.4f}, the same token at {self.equal / self.rows:.1%}"
            return f"Against float, on {count_text(self.rows, 'held-out token')}: {figures}"
        parts = [f"the same label at {self.equal / self.rows:.1%}"] if self.rows else []
        if errors := self._errors:
            among = f" in the worst of {len(errors)} outputs" if len(errors) > 1 else ""
            parts.append(f"a relative error of {max(errors):.2%}{among}")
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
            cost.add(call.method, results[-1], want)


def _has_weights(function: Function) -> bool:
    return any(x.is_constant and x.weight.is_learned for node in function.body.walk() for x in node.inputs)


def measure(
    open_file: Callable[[], Session],
    functions: Sequence[Function],
    samples: Sequence[Sample],
    scores: str | None,
    show: Callable[[str], None],
) -> Cost:
    """`functions` are those of the float model."""
    called = {trial.method for sample in samples for trial in sample}
    uncalled = [function.name for function in functions if function.name not in called and _has_weights(function)]
    cost, session = Cost(scores, len(samples), uncalled=uncalled), None
    methods = Methods(functions)
    has_state = any(function.states for function in functions)
    for count, sample in enumerate(samples, 1):
        show(f"Measuring the error: sample {count} of {len(samples)}")
        if session is None or has_state:
            session = None  # So that two are never in memory.
            session = open_file()
        _compare(cost, session, methods, sample)
    return cost
