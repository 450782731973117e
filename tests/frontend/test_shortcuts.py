"""Export's shortcuts leave the graph, its types and its lines as they are."""

from contextlib import nullcontext

import pytest
import torch
from torch.export import Dim

import ptec
from ptec.frontend.capture.patches.shortcuts import shortcuts
from ptec.frontend.origins import origin_of


class Block(torch.nn.Module):
    def __init__(self, bias):
        super().__init__()
        self.up, self.down = torch.nn.Linear(4, 6, bias), torch.nn.Linear(6, 4, bias)

    def forward(self, x):
        hidden = self.up(x).relu()
        return x + self.down(hidden)


def test_the_graph_is_the_same():
    model = torch.nn.Sequential(Block(True), Block(False), Block(True)).eval().requires_grad_(False)

    def nodes(context):
        with context:
            graph = ptec.export(model, (torch.ones(2, 3, 4),), dynamic_shapes=({1: Dim("n", max=9)},)).graph
        return [(node.format_node(), str(node.meta.get("val")), origin_of(node)) for node in graph.nodes]

    assert nodes(shortcuts()) == nodes(nullcontext())


def test_a_linear_layer_that_does_not_fit_still_fails():
    with shortcuts(), pytest.raises(ptec.PtecError):
        ptec.export(torch.nn.Linear(4, 6).eval().requires_grad_(False), (torch.ones(2, 5),))
