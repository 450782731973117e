import itertools
import math
import operator
import random

import pytest
import sympy
from torch.utils._sympy.functions import FloorDiv, PythonMod

from ptec import shapes
from ptec.frontend.symbolic import Symbols

n, m = shapes.symbol("n", 1, 12), shapes.symbol("m", 0, 7)

# Each operation on our expressions, on sympy's, and on integers.
OPERATIONS = [
    *((op, op, op) for op in (operator.add, operator.sub, operator.mul)),
    (operator.floordiv, FloorDiv, operator.floordiv),
    (operator.mod, PythonMod, operator.mod),
    (shapes.minimum, sympy.Min, min),
    (shapes.maximum, sympy.Max, max),
]


def random_expression(rng, leaves, depth):
    """Ours, sympy's, and a function from the symbols' values to the right answer."""
    if not depth or rng.random() < 0.15:
        number = rng.randint(-4, 9)
        return rng.choice([*leaves, (number, sympy.Integer(number), lambda _: number)])
    ours, theirs, plain = rng.choice(OPERATIONS)
    a, b = (random_expression(rng, leaves, depth - 1) for _ in range(2))
    if plain in (operator.floordiv, operator.mod) and shapes.lower(b[0]) <= 0:
        b = (3, sympy.Integer(3), lambda _: 3)
    return ours(a[0], b[0]), theirs(a[1], b[1]), lambda point: plain(a[2](point), b[2](point))


@pytest.mark.parametrize("largest", [12, 10**6])  # Bounds come from trying every case, and from intervals.
def test_random_expressions_keep_their_values_and_stay_within_their_bounds(largest):
    rng, wide = random.Random(0), shapes.symbol("n", 1, largest)
    symbols = Symbols()
    symbols.known = dict(zip(sympy.symbols("n m", integer=True), (wide, m), strict=True))
    leaves = [(ours, theirs, operator.itemgetter(ours)) for theirs, ours in symbols.known.items()]
    for _ in range(150):
        ours, theirs, truth = random_expression(rng, leaves, 3)
        converted = symbols.convert(theirs)
        for point in ({wide: a, m: b} for a, b in itertools.product((1, 2, 7, largest), (0, 3, 7))):
            assert shapes.evaluate(ours, point) == truth(point)
            assert shapes.lower(ours) <= truth(point) <= shapes.upper(ours)
            values = {symbol: point[known] for known, symbol, _ in leaves}
            assert shapes.evaluate(converted, point) == theirs.subs(values)


def test_bounds_are_exact_where_a_symbol_appears_twice():
    assert ((12 - n).lo, (12 - n).hi) == (0, 11)
    assert ((n - n // 2).lo, (n * (12 - n)).hi) == (1, 36)


def test_equal_expressions_are_one_object():
    assert (n + m) * (n - m) is n * n - m * m
    assert (4 * n + 2) // 2 is 2 * n + 1
    assert (n * m * 6) // (3 * m) is 2 * n
    assert shapes.same(2 * (n // 2) + n % 2, n)
    assert shapes.apply("trunc", n * 2.0) is 2 * n


def test_what_the_bounds_decide_is_a_plain_value():
    assert shapes.less(0, n) is True
    assert shapes.equal(n, 13) is False
    assert shapes.minimum(n, 20) is n
    assert shapes.select(shapes.less_equal(m, 7), 1, n) == 1
    with pytest.raises(TypeError, match="only at run time"):
        bool(shapes.less(m, n))


def test_an_unbounded_symbol_gives_unbounded_results():
    u = shapes.symbol("u", 0)
    assert ((u // 3).hi, (5 - u).lo, (u % 4).hi, (u * m).lo) == (math.inf, -math.inf, 3, 0)


def test_an_expression_may_be_thousands_of_steps_deep():
    size = wide = shapes.symbol("wide", 0, 10**6)
    for _ in range(1500):
        size = shapes.select(shapes.less(size, 2), 0, size - 2)
    assert [shapes.evaluate(size, {wide: value}) for value in (7, 3007)] == [0, 7]
    assert len(str(size)) <= 1000
