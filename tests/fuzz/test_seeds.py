"""A seeded share of the fuzzer, and proof that it notices what it is there to notice."""

from unittest import mock

import pytest
import torch

from ptec import ops, passes
from ptec.errors import PtecError
from tests.fuzz.graphs import Graph
from tests.fuzz.growing import generate
from tests.fuzz.oracle import Runs, Unsound
from tests.fuzz.shrinking import shrunk
from tests.fuzz.trial import DROPPED, MATCHED, trial


@pytest.mark.parametrize("first", range(0, 100, 20))
def test_random_graphs_match_eager(first):
    outcomes = []
    for seed in range(first, first + 20):
        verdict = trial(graph := generate(seed))
        assert not verdict.failed, f"Seed {seed} is among those that {verdict.outcome}.\n{verdict.detail}\n{graph}"
        outcomes.append(verdict.outcome)
    assert outcomes.count(MATCHED) >= 15


def graph_of(*expressions):
    x = torch.tensor([[1.0, 0.0, 4.0, 441.0], [9.0, 9.0, 9.0, 9.0]])
    lines = [f"v{at} = {expression}" for at, expression in enumerate(expressions)]
    return Graph([(x,)], [[2, 4]], {}, {"state": torch.zeros(1)}, lines, [f"v{len(lines) - 1}"])


@pytest.mark.parametrize(
    "expression",
    ["x0.sqrt().long()", "x0.sum(1).floor()", "(x0 - x0.mean(1, keepdim=True)).sign()", "x0.log()", "1 / -(x0 * 0)"],
)
def test_the_oracle_keeps_what_is_exact(expression):
    assert Runs(graph_of(expression)).scopes[0]["v0"].numel()


@pytest.mark.parametrize(
    "expression", ["(x0[1] / 7 * 7).floor()", "x0[1].log().exp() >= 9", "(x0 / 0).long()", "1 / (-x0).relu()"]
)
def test_the_oracle_drops_what_is_luck(expression):
    with pytest.raises(Unsound):
        Runs(graph_of(expression))


def test_the_oracle_drops_what_is_left_of_terms_that_cancel():
    terms = "x0[1].masked_fill(x0[1] > 0, 1e30)"
    with pytest.raises(Unsound):
        Runs(graph_of(f"({terms} @ x0.new_tensor([1.5, 1.5, -2.5, -0.5])).sign()"))


def test_a_wrong_rule_is_named_and_its_graph_is_shrunk():
    rules = passes.Rules()

    @rules.on(ops.elementwise.BY_NAME["sin"])
    def forget_the_sine(b, node):
        return node.inputs[0]

    graph = graph_of("x0 + 1", "v0.sin()", "v1 * 2")
    assert trial(graph).outcome == MATCHED
    with mock.patch("ptec.api.pipeline.OPTIMIZE", (passes.sweeping("wrong", rules), *passes.OPTIMIZE)):
        short, verdict = shrunk(graph, trial(graph), trial)
    assert verdict.failed
    assert verdict.outcome.endswith("forget_the_sine")
    assert short.lines == ["v1 = x0.sin()"]


def test_a_refusal_is_excused_only_if_stock_fails_too():
    assert trial(graph_of("x0 + len(str(x0.sum().item()).encode().hex()) * bool(x0.sum() > 0)")).outcome == DROPPED
    with mock.patch("ptec.export", side_effect=PtecError("No.")):
        assert trial(graph_of("x0 + 1")).failed
