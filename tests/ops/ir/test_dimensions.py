"""The algebra of symbolic sizes, against Python's own integers."""

import operator
import random
from itertools import product

import pytest

from ops.ir import dimensions
from ops.ir.dimensions import NotStatic, bounds, exact_quotient, never_exceeds
from ops.ir.sizes import Dimension
from workers.compiler.sizing import Ranges

DIMS = [Dimension("h", 0, 1, 13, 1, 7), Dimension("w", 1, 0, 24, 4, 8)]
H, W = (each.size for each in DIMS)
POINTS = list(product(range(1, 14), range(0, 25, 4)))
# Each on sizes, and on integers.
OPERATIONS = [
    *((each, each) for each in (operator.add, operator.sub, operator.mul)),
    (dimensions.minimum, min),
    (dimensions.maximum, max),
    (dimensions.less, operator.lt),
    (dimensions.equal, operator.eq),
    (dimensions.floor_divide, operator.floordiv),
    (dimensions.ceil_divide, lambda a, b: -(-a // b)),
    (dimensions.divided, lambda a, b: int(a / b)),
    (lambda a, b: dimensions.select(dimensions.less(a, 5), a, b), lambda a, b: a if a < 5 else b),
]


def drawn(draw, depth):
    """A size, and its value at each point."""
    if not depth or draw.random() < 0.2:
        number = draw.choice([-3, 1, 2, 2, 3, 4, 7])
        return draw.choice([(H, [h for h, _ in POINTS]), (W, [w for _, w in POINTS]), (number, [number] * len(POINTS))])
    (a, lefts), (b, rights) = drawn(draw, depth - 1), drawn(draw, depth - 1)
    on_sizes, on_integers = draw.choice(OPERATIONS[:7] if 0 in rights else OPERATIONS)
    return on_sizes(a, b), [int(on_integers(*pair)) for pair in zip(lefts, rights, strict=True)]


@pytest.mark.parametrize("seed", range(4))
def test_every_size_has_the_value_of_its_arithmetic_and_stays_within_its_bounds(seed):
    draw = random.Random(seed)
    for _ in range(150):
        (size, wanted), (other, others) = drawn(draw, 4), drawn(draw, 2)
        assert [Ranges(DIMS).sizes_at(point)(size) for point in POINTS] == wanted, size
        assert bounds(size)[0] <= min(wanted) <= max(wanted) <= bounds(size)[1], size
        assert not never_exceeds(size, other) or all(map(operator.le, wanted, others)), (size, other)


def test_equal_sizes_have_one_form():
    assert (H + 1) // 2 // 2 == (H + 1) // 4
    assert (W - 1) // 2 + 1 == W // 2
    assert exact_quotient(H * W * 6, W * 2) == 3 * H
    assert H + (100 - H) == 100
    assert never_exceeds(2 * (H // 2), H)


@pytest.mark.parametrize("use", [int, range, lambda n: n < 5, lambda n: n / 2, lambda n: n * 0.5])
def test_what_needs_one_value_says_so(use):
    with pytest.raises(NotStatic, match="a fixed size where there is h"):
        use(H)
