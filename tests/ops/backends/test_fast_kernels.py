"""Winograd, transposed convolutions by phases, folded scales, pieces in place, and chains in bands."""

from dataclasses import replace

import numpy as np
import pytest

from opforge.plugin import Registry
from ops.backends.cpu.winograd.plans import Layer, best_plan
from ops.plugins import load_registry
from tests.support.building import (
    HOST,
    ONE_OF_EACH_WIDTH,
    Forge,
    assert_identical,
    parse_model,
    run_onnxruntime,
    values,
)
from tests.support.models import assert_close
from tests.support.random_graphs import RandomGraph


def correlate(x, w, pads):
    """In float64, with no help from BLAS on infinities."""
    padded = np.pad(x.astype("float64"), [(0, 0), (0, 0), pads[::2], pads[1::2]])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    with np.errstate(invalid="ignore"):
        return np.einsum("ncyxij,fcij->nfyx", windows, w.astype("float64"))


def conv_model(shape, w, pads):
    text = f"g (float{list(shape)} x) => (y) {{ y = Conv<pads={pads}>(x, w) }}"
    return parse_model(text, w=w)


def forge_with(root, *, kernel=None, variant=None, l2_bytes=None):
    """One where a kernel always wins with a variant's schedule, or where the cache is tiny."""
    built_in, registry = load_registry(), Registry()
    registry.add(*built_in.definitions.values(), *built_in.formats.values(), *built_in.mappings.values())
    for each in built_in.kernels.values():
        forced = each.name == kernel
        registry.add(replace(each, score=lambda *_: 99, schedule=each.variants[variant]) if forced else each)
    cpu = built_in.devices["cpu"]
    registry.add(replace(cpu, targets=tuple(replace(t, l2_bytes=l2_bytes or t.l2_bytes) for t in cpu.targets)))
    return Forge(root, registry)


@pytest.mark.parametrize(
    ("variant", "shape", "filters", "pads"),
    [
        ("4x4 tiles", (2, 19, 23, 30), 70, [1, 1, 1, 1]),
        ("4x4 tiles", (1, 8, 1, 3), 9, [1, 0, 1, 0]),
        ("4x2 tiles", (1, 40, 9, 7), 12, [0, 2, 1, 0]),
        ("2x4 tiles", (3, 16, 6, 11), 16, [0, 0, 0, 0]),
        ("2x2 tiles", (1, 33, 7, 7), 130, [1, 1, 1, 1]),
    ],
)
def test_winograd_on_odd_sizes(forge, variant, shape, filters, pads):
    x, w = values(shape), values((filters, shape[1], 3, 3), seed=1)
    target = ONE_OF_EACH_WIDTH[filters % len(ONE_OF_EACH_WIDTH)]
    forced = forge_with(forge.root, kernel="winograd_conv", variant=variant)
    built = forced.model(conv_model(shape, w, pads), target=target)
    assert_close(built(x), correlate(x, w, pads), 4e-6)
    assert_identical(built(x, threads=1), built(x, threads=5))


@pytest.mark.parametrize(("shape", "filters"), [((1, 128, 7, 6), 136), ((7, 112, 3, 4), 160)])
def test_winograd_transforms_many_filters_for_a_few_tiles_at_run_time(forge, shape, filters):
    x, w, pads = values(shape), values((filters, shape[1], 3, 3), seed=1), [1, 1, 1, 1]
    x[0, 5, 0, 0] = np.inf
    built = forge_with(forge.root, kernel="winograd_conv", variant="4x4 tiles").model(conv_model(shape, w, pads))
    assert_close(built(x), correlate(x, w, pads), 4e-6)
    assert best_plan(
        Layer(shape[0], filters, *shape[2:], shape[1]), load_registry().targets["x86-64-v4"], (4, 4)
    ).is_late


def test_winograd_keeps_nan_and_infinity_where_they_belong(forge):
    x, w, pads = values((1, 32, 24, 24)), values((32, 32, 3, 3), seed=1), [1, 1, 1, 1]
    x[0, 3, 0, 0], x[0, 30, 9, 14], x[0, 7, 23, 5], w[5, 30, 1, 1] = np.nan, np.inf, -np.inf, 0
    built = forge.model(conv_model(x.shape, w, pads))
    assert built.kernels == ["winograd_conv"]
    assert_close(built(x), correlate(x, w, pads))


@pytest.mark.parametrize(
    ("size", "filters", "attrs"),
    [
        (2, 1, "strides=[2,2]"),
        (4, 20, "strides=[2,2], pads=[1,1,1,1]"),
        (3, 5, "strides=[2,2], pads=[1,1,1,1], output_padding=[1,1]"),
        (5, 3, 'strides=[3,1], auto_pad="SAME_LOWER"'),
    ],
)
def test_transposed_convolutions_by_phases(forge, size, filters, attrs):
    text = f"g (float[2,12,7,9] x) => (y) {{ t = ConvTranspose<{attrs}>(x, w, b) y = Tanh(t) }}"
    model, x = parse_model(text, w=(12, filters, size, size), b=(filters,)), values((2, 12, 7, 9))
    x[1, 4, 3, 3] = np.nan
    built = forge.model(model)
    assert built.kernels[0] == "phased_conv_transpose"
    assert_close(built(x), run_onnxruntime(model, x))


def test_scales_fold_after_a_product_but_an_epsilon_after_an_activation_stays(forge):
    text = """g (float[3,8] x) => (y, z) {
        m = MatMul(x, w) a = Add(m, b) c = Div(a, scale) y = Sub(c, b)
        n = MatMul(x, v) p = Clip(n, zero, one) q = Sub(p, one) r = Add(q, epsilon) z = Abs(r) }"""
    numbers = {"zero": np.float32(0), "one": np.float32(1), "epsilon": np.float32(1e-9)}
    model, x = (
        parse_model(text, w=(8, 20), v=np.eye(8, dtype="float32"), b=(20,), scale=(20,), **numbers),
        values((3, 8)),
    )
    (y, z), (want_y, want_z) = forge.model(model)(x), run_onnxruntime(model, x)
    assert_close(y, want_y)
    assert_identical(z, want_z)
    assert (z == np.float32(1e-9)).any()


def test_exact_sums_stay_exact(forge):
    text = """g (float[2,41] x, float[2,41] z, float[1,32,24,24] image) => (mean, quotient, sign, counts) {
        both = Mul(z, z) mean = ReduceMean(both, axes)
        m = MatMul(x, identity) d = Div(m, divisor) quotient = Floor(d)
        n = MatMul(x, identity) s = Sub(n, divisor) t = Mul(s, tenth) sign = Sign(t)
        counts = Conv(image, ones) }"""
    weights = {"identity": np.eye(41, dtype="float32"), "ones": np.ones((32, 32, 3, 3), "float32"), "axes": [1]}
    model = parse_model(text, divisor=np.float32(41), tenth=np.float32(0.1), **weights)
    x = 41 * np.arange(82, dtype="float32").reshape(2, 41)
    inputs = x, np.ones_like(x), np.rint(values((1, 32, 24, 24)))
    for got, want in zip(forge.model(model)(*inputs), run_onnxruntime(model, *inputs), strict=True):
        assert_identical(got, want)


def test_tuning_offers_no_layer_a_kernel_that_declined_it(forge):
    text = "g (float[1,32,24,24] x) => (y, counts) { y = Conv(x, w) counts = Conv(x, ones) }"
    model = parse_model(text, w=(32, 32, 3, 3), ones=np.ones((32, 32, 3, 3), "float32"))
    built, x = forge.model(model, tune=0.001), np.rint(values((1, 32, 24, 24)))
    assert built.manifest.tuning.measured == 2
    assert_identical(built(x)[1], run_onnxruntime(model, x)[1])


def test_packed_weights_that_equal_a_bias_stay_weights(forge):
    text = """g (float[4,1] x, float[4,1] z) => (p, y, q) {
        p = Add(x, b) y = Gemm<transB=1>(x, w, b) q = Gemm<transB=1>(z, w, c) }"""
    model, x = (
        parse_model(text, w=np.ones((16, 1), "float32"), b=np.ones((1, 16), "float32"), c=(1, 16)),
        values((4, 1)),
    )
    assert_close(forge.model(model, verify=False)(x, x)[2], run_onnxruntime(model, x, x)[2])


def test_joined_and_padded_tensors_are_written_in_place(forge):
    text = """g (float[1,16,9,10] x) => (y) {
        a = Conv(x, w) b = Conv(x, v) [join] c = Concat<axis=1>(a, b) y = Conv<pads=[1,1,1,1], group=32>(c, d) }"""
    model, x = parse_model(text, w=(16, 16, 1, 1), v=(16, 16, 1, 1), d=(32, 1, 3, 3)), values((1, 16, 9, 10))
    built = forge.model(model)
    assert_close(built(x), run_onnxruntime(model, x))
    padded, result = 32 * 11 * 12 * 4, 32 * 9 * 10 * 4
    assert built.manifest.arena_bytes == padded + result


def test_a_chain_in_bands_never_holds_its_wide_tensors_whole(forge):
    text = """g (float[1,8,150,130] x) => (y) {
        a = Conv(x, w) b = Relu(a) c = Conv<pads=[1,1,1,1], strides=[2,2], group=48>(b, d) y = Conv(c, v) }"""
    model, x = parse_model(text, w=(48, 8, 1, 1), d=(48, 1, 3, 3), v=(4, 48, 1, 1)), values((1, 8, 150, 130))
    built = forge_with(forge.root, l2_bytes=512 << 10).model(model, target=HOST)
    assert built.manifest.arena_bytes + built.manifest.scratch_bytes_per_thread < 48 * 150 * 130 * 4 / 3
    assert_close(built(x), run_onnxruntime(model, x))
    for threads in (3, 64):
        assert_identical(built(x, threads=threads), built(x, threads=1))


@pytest.mark.parametrize("seed", range(100, 108))
def test_random_networks_in_bands(forge, monkeypatch, seed):
    monkeypatch.setattr("ops.passes.tile_and_fuse.SPILL_COST", 1000)
    monkeypatch.setattr("ops.passes.tile_and_fuse.SPILL_SHARES", (0, 0.01))
    graph = RandomGraph(seed)
    model = graph.model(graph.outputs)
    built = forge_with(forge.root, l2_bytes=16 << 10).model(model, target=HOST, verify=False)
    got = built(graph.input, threads=3)
    for ours, want in zip(got if isinstance(got, list) else [got], run_onnxruntime(model, graph.input), strict=True):
        assert_close(ours, want, 1e-4)


def test_a_long_mean_down_columns(forge):
    text = "g (float[2,3001,50] x) => (y, z) { y = ReduceMean(x, axes) z = ReduceMax(x, axes) }"
    x = values((2, 3001, 50)) + np.float32(100)
    mean, peak = forge.model(parse_model(text, axes=[1]))(x)
    np.testing.assert_allclose(mean, x.mean(1, "float64", keepdims=True), 2e-7)
    assert_identical(peak, x.max(1, keepdims=True))
