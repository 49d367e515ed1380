"""Scales and shifts behind a sum become one multiply-add."""

import numpy as np

from tests.support.passes import module_after

TEXT = "g (float[4,8] x) => (y) { p = MatMul(x, w) a = Add(p, bias) m = Mul(a, gain) y = Sub(m, mean) }"
CONSTANTS = {name: np.arange(8, dtype="float32") + n for n, name in enumerate(("bias", "gain", "mean"), 1)}


def epilogue(forge, w):
    (function,) = module_after(forge, "fold-scales", TEXT, w=w, **CONSTANTS).functions()
    return function.nests[0].value


def test_they_fold_into_one_scale_and_one_shift(forge):
    value, (bias, gain, mean) = epilogue(forge, (8, 8)), CONSTANTS.values()
    assert (value.op, value.args[0].op) == ("multiply_add", "reduced")
    np.testing.assert_array_equal([each.data.buffer.value for each in value.args[1:]], [gain, bias * gain - mean])


def test_they_stay_behind_a_sum_that_may_be_exact(forge):
    assert epilogue(forge, np.eye(8, dtype="float32")).op == "subtract"
