"""The order of each stage's axes in memory."""

import pytest

from tests.support.passes import module_after

CHANNELS_LAST, ROW_MAJOR = (0, 2, 3, 1), (0, 1, 2, 3)
ROWS = {
    "a convolution": ("y = Identity(c)", CHANNELS_LAST),
    "an elementwise op behind it": ("y = Relu(c)", CHANNELS_LAST),
    "a pool behind it": ("y = MaxPool<kernel_shape=[2,2]>(c)", CHANNELS_LAST),
    "a transposition that moves nothing": ("y = Transpose<perm=[0,2,3,1]>(c)", ROW_MAJOR),
    "an elementwise op of the input": ("y = Relu(x)", ROW_MAJOR),
}


@pytest.mark.parametrize(("ending", "order"), ROWS.values(), ids=ROWS)
def test_channels_go_last_from_a_convolution_on(forge, ending, order):
    text = f"g (float[1,4,6,6] x) => (y) {{ c = Conv(x, w) {ending} }}"
    assert module_after(forge, "choose-layouts", text, w=(8, 4, 1, 1)).outputs[0].order == order
