"""Dataclasses that nobody registered, as inputs and outputs."""

from dataclasses import dataclass, field

import pytest
import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.utils import _pytree as pytree

import ptec
from tests.support import Loaded, assert_same, compiled

ROWS = {0: Dim("rows", max=6)}


@dataclass(frozen=True, slots=True)
class Extra:
    bias: Tensor
    mask: Tensor | None = None


@dataclass
class Batch:
    x: Tensor
    extras: list[Extra] = field(default_factory=list)
    dtype: torch.dtype = torch.float64


@dataclass
class Result:
    scores: Tensor
    loss: Tensor | None
    parts: dict[str, Extra]


class Model(nn.Module):
    def forward(self, batch):
        assert isinstance(batch, Batch)
        [extra] = batch.extras
        assert extra.mask is None
        return Result((batch.x + extra.bias).to(batch.dtype), None, {"twice": Extra(batch.x * 2)})


def _batch(rows):
    return Batch(torch.randn(rows, 3), [Extra(torch.randn(3))])


@pytest.mark.parametrize(
    "dims", [({"x": ROWS},), {"batch": Batch(ROWS, [Extra(None)])}, ([ROWS, [None]],)], ids=["dict", "own", "list"]
)
def test_fields_are_inputs_and_outputs_in_their_order(dims):
    method = Loaded(compiled(ptec.export(Model(), (_batch(2),), dynamic_shapes=dims)))
    for batch in map(_batch, (6, 1)):
        result = Model()(batch)
        assert_same(method(batch.x, batch.extras[0].bias), [result.scores, result.parts["twice"].bias])


def test_nothing_is_registered_and_the_program_can_be_saved(tmp_path):
    model, known = Model(), set(pytree.SUPPORTED_NODES)
    torch.export.save(ptec.export(model, (), {"batch": _batch(2)}), tmp_path / "model.pt2")
    assert set(pytree.SUPPORTED_NODES) == known
    assert isinstance(model(_batch(2)), Result)
    assert ptec.check(ptec.compile(tmp_path / "model.pt2"), tmp_path / "model.pt2")


def test_checking_calls_the_model_with_its_own_classes():
    model = ptec.Model((Model(), (_batch(2),), ({"x": ROWS},)))
    assert ptec.check(ptec.compile(model), model)


def test_what_the_constructor_derives_is_an_input_too():
    @dataclass
    class Scaled:
        x: Tensor

        def __post_init__(self):
            self.x = self.x * 2
            self.sign = self.x.sign()

    class Product(nn.Module):
        def forward(self, given):
            return given.x * given.sign

    method = Loaded(compiled(ptec.export(Product(), (Scaled(torch.ones(3)),))))
    other = Scaled(-torch.rand(3))
    assert_same(method(other.x, other.sign), [Product()(other)])
