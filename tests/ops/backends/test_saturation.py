"""x86's product of bytes saturates, and the GEMM driver takes it only where its guard allows."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from ops.backends.cpu.gemm.saturation import GuardedDriver, guards
from ops.backends.cpu.gemm.tiles import Tiling
from tests.support.building import ONE_OF_EACH_WIDTH, assert_identical, parse_model
from tests.support.quantized import Quantized
from tests.support.wide_vectors import avx512_on_avx2

TARGETS = [name for name in ONE_OF_EACH_WIDTH if name.startswith("x86")]
# The op, its attributes, the shapes of its operands, and the axis of each that is summed.
PRODUCTS = {
    "tails": ("MatMulInteger", "", (13, 54), (54, 43), 1, 0),
    "one row": ("MatMulInteger", "", (1, 16), (16, 150), 1, 0),
    "blocks": ("MatMulInteger", "", (7, 4210), (4210, 17), 1, 0),
    "batches": ("MatMulInteger", "", (2, 7, 36), (2, 36, 21), 2, 1),
    "windows": ("ConvInteger", "<strides = [2, 2], pads = [1, 1, 1, 1]>", (2, 18, 5, 13), (19, 18, 3, 3), 1, 1),
    "blocks of windows": ("ConvInteger", "", (1, 720, 4, 5), (9, 720, 3, 2), 1, 1),
    "groups": ("ConvInteger", "<group = 2, dilations = [1, 2]>", (1, 44, 3, 9), (20, 22, 2, 3), 1, 1),
}


def pair_at(shape, axis, first, random):
    index = [random.integers(size) for size in shape]
    index[axis] = slice(first, first + 2)
    return tuple(index)


@pytest.mark.parametrize("target", TARGETS + ["emulated"] * (TARGETS[-1:] == ["x86-64-v3"]))
@pytest.mark.parametrize("name", PRODUCTS)
def test_one_pair_that_would_saturate_is_found_wherever_it_lies(forge, monkeypatch, target, name):
    target = avx512_on_avx2(monkeypatch) if target == "emulated" else target
    op, attrs, x_shape, w_shape, x_axis, w_axis = PRODUCTS[name]
    random, terms, guarded = np.random.default_rng(0), w_shape[w_axis], []
    w = random.integers(-60, 60, w_shape).astype("int8")
    firsts = sorted({0, terms - 2, *range(0, terms, 2 * (terms // 40 + 1))})
    for first in firsts:
        w[pair_at(w_shape, w_axis, first, random)] = random.choice([-128, -100, 100, 127])
    emit = GuardedDriver.emit
    monkeypatch.setattr(GuardedDriver, "emit", lambda driver: guarded.append(emit(driver)))
    net = parse_model(f"g (uint8{list(x_shape)} x) => (y) {{ y = {op}{attrs}(x, w) }}", w=w)
    built, reference = forge.model(net, target=target, verify=False), ReferenceEvaluator(net)
    assert guarded
    for first in [*firsts, *range(terms, x_shape[x_axis], 2)] * 4:
        x = random.integers(0, 128, x_shape).astype("uint8")
        x[pair_at(x_shape, x_axis, first, random)] = 255
        assert_identical(built(x), reference.run(None, {"x": x})[0])


@pytest.mark.parametrize("target", TARGETS)
def test_sums_on_both_sides_of_16_bits_are_exact_for_any_number_of_rows(forge, target):
    w = np.zeros((16, 8), "int8")
    w[0:2, 0], w[2:4, 1], w[4:6, 2], w[6:8, 3], w[8:10, 4] = (127, 2), (-128, -1), (64, 64), (-64, -65), (127, -128)
    net = parse_model("g (uint8[n, 16] x) => (y) { y = MatMulInteger(x, w) }", w=w)
    built = forge.model(net, target=target, dims={"n": {"max": 20}}, verify=False)
    for first in range(0, 10, 2):
        for second in (127, 128, 129, 191, 192, 253, 254, 255):
            x = np.zeros((second % 20 + 1, 16), "uint8")
            x[-1, first : first + 2] = 255, second
            assert_identical(built(x), x.astype("int32") @ w.astype("int32"))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("dtype", "zero_point"), [("uint8", 230), ("uint8", 255), ("int8", 90)])
def test_bytes_around_a_high_zero_point_are_mirrored(forge, target, dtype, zero_point):
    net = Quantized()
    for op, x_shape, w_shape, attrs in (
        ("MatMulInteger", (9, 48), (48, 21), {}),
        ("ConvInteger", (1, 32, 6, 7), (19, 32, 3, 3), {"pads": [1] * 4, "strides": [2, 2]}),
        ("ConvInteger", (1, 32, 12, 12), (32, 32, 3, 3), {"pads": [1] * 4}),
    ):
        x, w = net.input(x_shape, dtype), net.constant(net.drawn(w_shape, "int8"))
        zeros = map(net.constant, (np.array(zero_point, dtype), np.int8(-3)))
        net.outputs.append(net.op(op, x, w, *zeros, **attrs))
    built = forge.model(net.finished(), target=target, verify=False)
    assert sum(each.op == "negative" for each in built.manifest.kernels) == 3
    feed = {f"x{number}": x for number, x in enumerate(net.arrays)}
    net.check(built(*net.arrays), ReferenceEvaluator(net.model).run(None, feed))


def test_a_guard_has_only_the_pairs_that_can_saturate():
    weights = np.zeros((8, 16), "int8")
    weights[:, 0] = [64, 64, 127, -128, 100, 29, -128, -1]
    weights[4:6, 9], weights[4:6, 3] = (70, 70), (-40, -90)
    assert guards(Tiling(16, 8, 1), 8, weights).reshape(2, 8).tolist() == [
        [0, 0, 0, 0, -100, -90, -128, -1],
        [0, 0, 0, 0, -70, -70, 0, 0],
    ]
