"""The affine algebra, against NumPy at every point."""

from itertools import product

import numpy as np
import pytest

from opforge.graph import Tensor
from ops.ir import dimensions
from ops.ir.affine import interval
from ops.ir.indices import Axis, Index, flat_address

AXES = [Axis(extent) for extent in (3, 4, 6)]
POINTS = dict(zip(AXES, np.indices([axis.extent for axis in AXES]), strict=True))


def values_of(index):
    def atom_values(atom):
        return POINTS[atom] if isinstance(atom, Axis) else values_of(atom.dividend) // atom.divisor

    return sum((factor * atom_values(atom) for atom, factor in index.parts), np.full((3, 4, 6), index.offset))


@pytest.mark.parametrize("seed", range(20))
def test_an_index_has_the_values_of_its_arithmetic_within_its_bounds(seed):
    random, known = np.random.default_rng(seed), [(Index.of(axis), POINTS[axis]) for axis in AXES]
    for _ in range(25):
        (a, x), (b, y) = (known[n] for n in random.integers(len(known), size=2))
        n, divisor = int(random.integers(-4, 5)), int(random.integers(1, 7))
        options = [(a + b, x + y), (a - b, x - y), (a * n, x * n), (a + Index.of(n), x + n)]
        index, want = [*options, (a // divisor, x // divisor), (a % divisor, x % divisor)][random.integers(6)]
        np.testing.assert_array_equal(values_of(index), want)
        assert index.low <= want.min() <= want.max() <= index.high
        known.append((index, want))


def test_the_pieces_of_a_reshaped_index_cancel():
    flat = Index.of(Axis(24))
    assert flat_address([flat // 12, flat // 4 % 3, flat % 4], (2, 3, 4), (0, 1, 2)) == flat


def test_a_dimension_with_one_value_is_an_int():
    n = dimensions.element(Tensor("n", (), "int64"), 0, 0, 100)
    assert (n + (100 - n), dimensions.bounds(7 - 2 * n), dimensions.divided(6 * n + 3, 3)) == (
        100,
        (-193, 7),
        2 * n + 1,
    )


@pytest.mark.parametrize("op", ["add", "subtract", "multiply", "floor_divide", "mod", "fmod", "maximum", "bitwise_and"])
def test_an_interval_holds_every_result(op):
    for a, b in product([(-5, 3), (0, 7), (4, 5), (-9, -2)], [(1, 1), (3, 3), (2, 6), (-4, -1)]):
        results = getattr(np, op)(*np.ix_(range(a[0], a[1] + 1), range(b[0], b[1] + 1)))
        low, high = interval(op, a, b) or (-np.inf, np.inf)
        assert low <= results.min() <= results.max() <= high
