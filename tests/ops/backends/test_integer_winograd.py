from dataclasses import replace

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from ops.backends.cpu import integer_kernels
from ops.backends.cpu.gemm import microkernels
from ops.backends.cpu.winograd import integers
from ops.backends.cpu.winograd.plans import TILE_SHAPES
from ops.plugins import load_registry
from tests.support.building import ONE_OF_EACH_WIDTH, assert_identical, parse_model
from tests.support.quantized import Quantized

KERNEL = "integer_winograd_conv"
TARGETS = [name for name in ONE_OF_EACH_WIDTH if integers.pair_microkernel(load_registry().target(name))]
pytestmark = pytest.mark.skipif(not TARGETS, reason="needs a target that multiplies pairs of int16")


@pytest.fixture
def always(monkeypatch):
    monkeypatch.setattr(integer_kernels, "MAX_WINOGRAD_COST", np.inf)


def convolved(x, w, x_zero=0, w_zero=0, pad=1):
    image = np.pad(x.astype("int64") - x_zero, [(0, 0), (0, 0), (pad, pad), (pad, pad)])
    filters = w.astype("int64") - np.reshape(w_zero, (-1, 1, 1, 1))
    return np.einsum("ncyxij,fcij->nfyx", sliding_window_view(image, (3, 3), (2, 3)), filters).astype("int32")


def check(forge, layers, **options):
    net, wanted = Quantized(), []
    for shape, filters, (x_type, w_type), pad in layers:
        x, w = net.drawn(shape, x_type), net.drawn((filters, shape[1], 3, 3), w_type)
        zeros = [net.drawn((), x_type), *[net.drawn(filters, w_type)] * (w_type == "uint8")]
        operands = net.given(x), *map(net.constant, (w, *zeros))
        net.outputs.append(net.op("ConvInteger", *operands, pads=[pad] * 4))
        wanted.append(convolved(x, w, *zeros, pad=pad))
    built = forge.model(net.finished(), verify=False, **options)
    assert KERNEL in built.kernels and "integer_conv" not in built.kernels
    results = built(*net.arrays)
    net.check(results if len(layers) > 1 else [results], wanted)


@pytest.mark.parametrize("target", TARGETS)
def test_sums_are_exact_with_tails_and_zero_points(forge, always, target):
    layers = [
        ((2, 19, 9, 14), 21, ("uint8", "int8"), 1),
        ((1, 166, 3, 7), 17, ("int8", "uint8"), 0),
        ((1, 64, 38, 41), 16, ("int8", "int8"), 1),
    ]
    check(forge, layers, target=target)


@pytest.mark.parametrize("tile", TILE_SHAPES)
def test_each_shape_of_tile_is_exact(forge, always, monkeypatch, tile):
    plan = integers.best_integer_plan
    monkeypatch.setattr(integers, "best_integer_plan", lambda layer, target, _: plan(layer, target, tile))
    check(forge, [((1, 24, 7, 5), 16, ("uint8", "int8"), 1)], target=TARGETS[0])


def test_sixteen_lanes_are_exact_with_the_instruction_emulated(forge, always, monkeypatch):
    pairs = microkernels.microkernel_for(target := load_registry().target(TARGETS[0]), "int16", "int8").emulated()
    monkeypatch.setattr(microkernels, "MICROKERNELS", [pairs])
    plan, wide = integers.best_integer_plan, replace(target, vector_bytes=64, vector_registers=32)
    monkeypatch.setattr(integers, "best_integer_plan", lambda layer, _, tile: plan(layer, wide, tile))
    check(forge, [((1, 70, 7, 9), 37, ("uint8", "int8"), 1)], target=TARGETS[0])


@pytest.mark.parametrize(("channels", "is_winograd"), [(113, True), (114, False)])
def test_the_largest_sums_are_exact_or_left_to_the_direct_kernel(forge, always, channels, is_winograd):
    w = np.stack([np.full((channels, 3, 3), each, "int8") for each in (-128, 127) * 8])
    net = parse_model(f"g (uint8[3, {channels}, 8, 8] x) => (y) {{ y = ConvInteger<pads = [1, 1, 1, 1]>(x, w) }}", w=w)
    built = forge.model(net, target=TARGETS[0], verify=False)
    assert (KERNEL in built.kernels) == is_winograd
    # The second and the third take the input transform to its extremes.
    signs = np.outer(*[np.array([0, 1, 0, 0, 0, 1, 0, 0])] * 2), np.outer(*[np.array([1, -1, -1, 1] * 2)] * 2)
    x = np.stack([np.broadcast_to(255 * (each > 0), (channels, 8, 8)) for each in (np.ones(1), *signs)]).astype("uint8")
    assert_identical(built(x), convolved(x, w))


def test_one_library_is_exact_at_each_size(forge):
    w = Quantized().drawn((32, 32, 3, 3), "int8")
    net = parse_model("g (uint8[n, 32, h, w] x) => (y) { y = ConvInteger<pads = [1, 1, 1, 1]>(x, f) }", f=w)
    built = forge.model(net, target=TARGETS[0], dims={"n": {"max": 2}, "h": {"max": 30}, "w": {"max": 30}})
    assert KERNEL in built.kernels
    for batch, *size in ((1, 1, 1), (2, 5, 30), (1, 30, 3), (2, 30, 30)):
        x = Quantized().drawn((batch, 32, *size), "uint8")
        assert_identical(built(x), convolved(x, w))


def test_the_filters_stay_bytes(forge):
    w = Quantized().drawn((256, 128, 3, 3), "int8")
    net = parse_model("g (uint8[1, 128, 14, 14] x) => (y) { y = ConvInteger(x, w) }", w=w)
    built = forge.model(net, target=TARGETS[0], verify=False)
    assert KERNEL in built.kernels
    assert (built.folder / built.manifest.library).stat().st_size < w.nbytes + 60_000
