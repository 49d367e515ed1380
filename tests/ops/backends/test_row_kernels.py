"""Softmaxes and normalisations, whose passes run as one kernel over blocks of rows."""

import numpy as np
import pytest

from tests.support.building import ONE_OF_EACH_WIDTH, parse_model, run_onnxruntime, values
from tests.support.models import assert_close, softmax


def normalised(x):
    centred = x - x.mean(-1, "float64", keepdims=True)
    return centred / np.sqrt((centred**2).mean(-1, keepdims=True) + 1e-5)


@pytest.mark.parametrize("target", ONE_OF_EACH_WIDTH)
def test_each_is_one_step(forge, target):
    text = """g (float[3,301,77] x, float[77] s, float[5,2,9000] z, float16[2,3,5,40] h) => (a, b, c) {
        a = LayerNormalization(x, s, s) b = Softmax(z) c = Softmax(h) }"""
    x, s, z, h = values((3, 301, 77)), values((77,)), values((5, 2, 9000)), values((2, 3, 5, 40), "float16")
    x[1, 300, 76] = np.nan
    built = forge.model(parse_model(text), target=target)
    a, b, c = built(x, s, z, h)
    assert len(built.manifest.steps) == 3
    assert_close(a, normalised(x) * s + s, 1e-6)
    np.testing.assert_allclose(b, softmax(z), 2e-6)
    np.testing.assert_allclose(c, softmax(h), 1e-3, 1e-7)


BODIES = {
    "a pass is an output": "m = ReduceMax(x, last) z = Sub(x, m) t = ReduceSum(z, last) y = Mul(z, t)",
    "reads other rows": "m = ReduceMax(x, last) t = Transpose<perm=[0,2,1]>(m) y = Sub(x, t) z = Neg(m)",
    "reads a mirrored row": "m = ReduceMax(x, last) t = Slice(m, last, far, rows, last) y = Sub(x, t) z = Neg(x)",
    "reduces down next": "m = ReduceMax(x, last) d = Sub(x, m) z = ReduceSum(d, rows) y = Mul(d, z)",
    "two axes": "m = ReduceMean(x, both) d = Sub(x, m) z = ReduceL2(d, both) y = Div(d, z)",
    "into a padding": "p = Softmax(x) y = Pad(p, pads) z = Concat<axis=1>(x, p)",
    "from a padding": "p = Pad(x, pads) y = Softmax(p) t = Tile(x, tiles) z = LogSoftmax(t)",
    "from a view": "r = Reshape(x, shape) y = Softmax(r) t = Transpose<perm=[0,2,1]>(x) z = Softmax(t)",
    "channels last": "r = Reshape(x, image) c = Conv(r, w) y = Softmax<axis=1>(c) z = Softmax<axis=3>(c)",
}


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_rows_among_other_layers(forge, body):
    constants = {"last": [-1], "rows": [1], "both": [1, 2], "far": [-999], "pads": [0, 1, 2, 0, 3, 0]}
    constants |= {"tiles": [1, 2, 1], "shape": [15, 49, 20], "image": [3, 10, 14, 35], "w": (20, 10, 1, 1)}
    model, x = parse_model(f"g (float[3,70,70] x) => (y, z) {{ {body} }}", **constants), values((3, 70, 70))
    for got, want in zip(forge.model(model)(x), run_onnxruntime(model, x), strict=True):
        assert_close(got, want, 1e-5)
