"""Each fault is made in a function that first passes."""

import pytest

from ptec import ir, shapes
from ptec.dtypes import DType
from tests.ir.support import built, tensor

ROWS, OTHER = shapes.symbol("rows", 1, 9), shapes.symbol("other", 1, 9)


def assert_caught(body, spoil, message):
    function = built(body, tensor(ROWS), tensor(OTHER))
    ir.verify(function)
    spoil(list(function.body)[-1], function)
    with pytest.raises(AssertionError, match=message):
        ir.verify(function)


def test_a_wrong_symbolic_size():
    def spoil(node, _):
        node.output.type = tensor(OTHER)

    assert_caught(lambda b, x, y: b.elementwise("sin", x), spoil, r"gives float32\[rows\], not float32\[other\]")


@pytest.mark.parametrize(
    ("change", "message"),
    [(lambda given: given[:-1], "2 arguments, not 3"), (lambda given: given[::-1], "for its Tensor `self`")],
)
def test_a_kernels_arguments(change, message):
    def spoil(node, _):
        node.attrs = node.attrs._replace(arguments=change(node.attrs.arguments))

    assert_caught(lambda b, x, y: b.call("add.out", x, x, 1, type=x.type), spoil, message)


def yield_the_other(node, function):
    node.regions[0].end.set_inputs(function.body.parameters[1:])


def test_a_loop_that_changes_a_size():
    assert_caught(lambda b, x, y: b.loop(3, [x], lambda _, x: [b.add(x, 1)]), yield_the_other, "changes a carried type")


def test_a_branch_of_another_type():
    def body(b, x, y):
        condition = b.item(b.cast(b.select(y, 0, 0), DType.bool))
        return b.branch(condition, lambda: [b.add(x, 1)], lambda: [x])

    assert_caught(body, yield_the_other, "has a side whose results")
