"""Attention, short rows, transpositions, narrow groups, and layers that share their code."""

import numpy as np
import pytest

from tests.support.building import HOST, ONE_OF_EACH_WIDTH, assert_identical, parse_model, run_onnxruntime, values
from tests.support.models import assert_close, softmax


def test_attention_with_masks_and_nan(forge):
    text = """g (float[2,3,37,49] x, float[2,3,49,20] v) => (y, z, shown) {
        p = Softmax(x) y = MatMul(p, v) n = Neg(x) shown = Softmax(n) z = MatMul(shown, v) }"""
    x, v = values((2, 3, 37, 49)), values((2, 3, 49, 20), seed=1)
    x[0, 0, :, 30:], x[0, 1, :, :7], x[0, 2, 5], x[1, 0, 3, 48], x[1, 1, 0, 0] = -np.inf, -95, -np.inf, np.nan, 95
    built = forge.model(parse_model(text))
    y, z, shown = built(x, v)
    assert_close(y, softmax(x) @ v, 1e-6)
    np.testing.assert_allclose(built(np.zeros_like(x), np.full_like(v, 3e38))[0], 3e38, 1e-5)
    assert_close(z, softmax(-x) @ v, 1e-6)
    # A softmax that is seen keeps its denormals.
    np.testing.assert_allclose(shown, softmax(-x), 1e-5, 3e-45)


@pytest.mark.parametrize("far", [np.inf, 1e30, 3e38])
def test_attention_keeps_the_least_weights(forge, far):
    text = "g (float[24,40] x, float[40,20] u) => (y) { p = Softmax(x) v = Neg(u) y = MatMul(p, v) }"
    x, u = np.full((24, 40), -np.inf, "float32"), np.zeros((40, 20), "float32")
    x[:, 0], x[:, 1], u[1] = 0, np.linspace(-80, -100 if far == np.inf else -90, 24), far
    # Values near overflow leave no room to lift the weights, which then have a denormal's few digits.
    np.testing.assert_allclose(forge.model(parse_model(text))(x, u), softmax(x) @ -u, 1e-6 if far < 1e38 else 1e-3)


@pytest.mark.parametrize("target", ONE_OF_EACH_WIDTH)
def test_many_short_rows(forge, target):
    shapes = [(9, 17), (37, 49), (2, 19, 64), (8, 1000)]
    ports = ", ".join(f"float{list(shape)} x{n}" for n, shape in enumerate(shapes))
    body = " ".join(f"s{n} = ReduceSum(x{n}, last) m{n} = ReduceMax(x{n}, last)" for n in range(len(shapes)))
    outputs = ", ".join(f"s{n}, m{n}" for n in range(len(shapes)))
    inputs = [values(shape) for shape in shapes]
    inputs[1][3, 48], inputs[1][36, 40] = np.nan, np.inf
    got = forge.model(parse_model(f"g ({ports}) => ({outputs}) {{ {body} }}", last=[-1]), target=target, verify=False)
    results = got(*inputs)
    for x, total, peak in zip(inputs, results[::2], results[1::2], strict=True):
        assert_close(total, x.sum(-1, "float64", keepdims=True), 5e-7)
        assert_identical(peak, x.max(-1, keepdims=True))


@pytest.mark.parametrize("target", ONE_OF_EACH_WIDTH)
def test_transpositions_in_squares(forge, target):
    text = """g (float[2,21,5,35] x, float[2,35,5,21] z, float16[9,70] h, uint8[40,33] u) => (a, b, c, d) {
        a = Transpose<perm=[0,3,2,1]>(x) b = Sub(z, a) c = Transpose(h) d = Transpose(u) }"""
    x, z, h, u = values((2, 21, 5, 35)), values((2, 35, 5, 21)), values((9, 70), "float16"), values((40, 33), "uint8")
    wanted = x.swapaxes(1, 3), z - x.swapaxes(1, 3), h.T, u.T
    for got, want in zip(forge.model(parse_model(text), target=target)(x, z, h, u), wanted, strict=True):
        assert_identical(got, want)


@pytest.mark.parametrize(
    ("groups", "channels", "filters", "size", "attrs"),
    [
        (9, 4, 4, 3, "pads=[1,1,1,1]"),
        (5, 3, 2, 5, "strides=[2,1]"),
        (12, 1, 2, 3, "dilations=[2,2]"),
        (6, 2, 2, 1, "strides=[1,1]"),
    ],
)
def test_narrow_groups_keep_nan_to_themselves(forge, groups, channels, filters, size, attrs):
    shape = (2, groups * channels, 9, 23)
    text = f"g (float{list(shape)} x) => (y) {{ t = Conv<group={groups}, {attrs}>(x, w, b) y = Abs(t) }}"
    model, x = parse_model(text, w=(groups * filters, channels, size, size), b=(groups * filters,)), values(shape)
    x[1, channels, 4, 4] = np.nan
    built = forge.model(model)
    has_wide_vectors = HOST.startswith(("x86-64-v3", "x86-64-v4"))
    assert built.kernels[0] == ("grouped_conv" if filters == 2 or has_wide_vectors else "direct_conv")
    assert_close(built(x), run_onnxruntime(model, x))


def test_a_grouped_window_over_a_whole_plane(forge):
    model, x = (
        parse_model("g (float[1,2,64,64] x) => (y) { y = Conv<group=2>(x, w) }", w=(4, 1, 64, 64)),
        values((1, 2, 64, 64)),
    )
    assert_close(forge.model(model)(x), run_onnxruntime(model, x))


def test_layers_of_one_shape_share_code_and_not_weights(forge):
    layers = " ".join(
        f"a{n} = Conv<pads=[1,1,1,1]>(x{n}, w{n}) b{n} = Conv<pads=[1,1,1,1], group=32>(a{n}, d{n}) "
        f"x{n + 1} = Conv(b{n}, p{n})"
        for n in range(3)
    )
    sizes = {"w": (32, 32, 3, 3), "d": (32, 1, 3, 3), "p": (32, 32, 1, 1)}
    weights = {f"{name}{n}": values(shape, seed=n) / 8 for name, shape in sizes.items() for n in range(3)}
    model, x = parse_model(f"g (float[1,32,16,16] x0) => (x3) {{ {layers} }}", **weights), values((1, 32, 16, 16))
    built = forge.model(model)
    assert_close(built(x), run_onnxruntime(model, x))
    assert len({step.symbol for step in built.manifest.steps}) < len(built.manifest.steps) * 2 / 3


def test_gathers_of_constant_indices(forge):
    indices = {"a": -2, "b": [4, 2, 0], "c": [-1, 0, 1], "d": [3, 3], "e": [1, -3, 3], "f": [[1, 2]]}
    body = " ".join(f"y{name} = Gather<axis=1>(x, {name})" for name in indices)
    text = f"g (float[2,5,7] x) => ({', '.join(f'y{name}' for name in indices)}) {{ {body} }}"
    x = values((2, 5, 7))
    for got, places in zip(forge.model(parse_model(text, **indices))(x), indices.values(), strict=True):
        assert_identical(got, x.take(places, 1))
