"""A method's results, which must be of one kind on every call."""

from typing import Any
from unittest import mock

import torch
from torch.utils import _pytree as pytree

from ptec.frontend.capture.rewriting.graph.blocks import Check
from ptec.frontend.capture.rewriting.running.forms import Choice, chosen, options
from ptec.frontend.capture.rewriting.running.joining import Variables
from ptec.frontend.capture.rewriting.running.lists import Listed, Varied
from ptec.frontend.capture.rewriting.running.paths import outcome_of
from ptec.frontend.capture.rewriting.running.trace import active


def _plain(value: Any) -> Any:
    if isinstance(value, Varied):
        active().refuse(
            "the model returns a list whose length depends on data or on a dynamic size, but a method has a fixed "
            "number of results. Return torch.stack, torch.cat or torch.tensor of it."
        )
    return list(map(_without_lists, value)) if isinstance(value, Listed) else value


def _without_lists(result: Any) -> Any:
    return pytree.tree_map(_plain, result, is_leaf=lambda value: isinstance(value, Listed))


def _kind(result: Any) -> str:
    def named(leaf: Any) -> str:
        if isinstance(leaf, torch.Tensor):
            return f"a {str(leaf.dtype).removeprefix('torch.')} tensor of rank {leaf.ndim}"
        return "None" if leaf is None else f"a {type(leaf).__name__.removeprefix('Sym').lower()}"

    return ", ".join(map(named, pytree.tree_leaves(result))) or "nothing"


def _richness(result: Any) -> int:
    return sum(leaf.ndim + 1 for leaf in pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor))


def _merged(result: Choice) -> Any:
    """Paths that were kept apart may yet give results of one kind."""
    with mock.patch.object(active().plan, "keeps_apart", new=False):
        return outcome_of(lambda: chosen(result), Variables())[0]


def returned(result: Any) -> Any:
    """Of several kinds, the one with the most tensors is kept, and calls that would give another fail."""
    if isinstance(result, Choice) and active().plan.keeps_apart:
        result = _merged(result)
    if not isinstance(result, Choice):
        return _without_lists(result)
    trace = active()
    pairs = [(condition, _without_lists(option)) for condition, option in options(result)]
    condition, kept = max(pairs, key=lambda pair: _richness(pair[1]))
    others = " or ".join(dict.fromkeys(_kind(option) for _, option in pairs if option is not kept))
    holding = trace.recorder.hold(condition)
    trace.recorder.add(Check(holding.args[0], f"the model returns {others} here, which this file cannot", holding.meta))
    trace.warn(
        f"the model returns {_kind(kept)} on some paths, and {others} on others. A method's results are of one kind, "
        "so the file fails calls that take the others. Return one kind on every path. If the other is that of a loop "
        "with no turns, give the Dim min=1."
    )
    return kept
