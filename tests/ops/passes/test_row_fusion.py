"""Stages that work row by row share one loop."""

import pytest

from tests.support.passes import module_after


def groups(forge, shape, axis):
    text = f"g (float[{shape}] x) => (y) {{ y = Softmax<axis={axis}>(x) }}"
    return module_after(forge, "fuse-rows", text).row_groups


def test_a_softmax_of_dense_rows_is_one_group(forge):
    assert [[stage.shape for stage in group] for group in groups(forge, "6,40", 1)] == [[(6, 1), (6, 40)] * 2]


@pytest.mark.parametrize(("shape", "axis"), [("40,40", 0), ("40,3", 1), ("1,40", 1), ("2,1000000", 1)])
def test_columns_and_rows_that_are_short_alone_or_past_the_cache_are_not(forge, shape, axis):
    assert groups(forge, shape, axis) == []
