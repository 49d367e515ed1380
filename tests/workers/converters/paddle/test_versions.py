"""Corners where Paddle's kernels have changed. The values are those that each version of Paddle gives."""

import numpy as np
import pytest

from tests.support.formats.paddle_building import Case, op, pdmodel

FOUR, RAMP = np.arange(4, dtype="float32"), np.arange(13, dtype="float32")
ROW = np.arange(1, 9, dtype="float32").reshape(1, 1, 1, 8)
# From a pixel and a half before the row to as far behind it, each between two pixels.
BETWEEN = np.stack([np.arange(-1, 10, dtype="float32") / 4 - 1, np.zeros(11, "float32")], -1)[None, None]
HALVES = np.float32([0.5, -0.5, 2.5])


def backwards(start, end, want):
    return Case(
        "strided_slice", {"Input": FOUR, "starts": [start], "ends": [end], "strides": [-1]}, np.float32(want), axes=[0]
    )


def nearest(want, padding_mode="zeros"):
    attrs = {"mode": "nearest", "padding_mode": padding_mode, "align_corners": False}
    return Case("grid_sample grid_sampler", {"X": ROW, "Grid": BETWEEN}, np.float32([[[want]]]), "Output", **attrs)


def linear(want, **attrs):
    attrs |= {"interp_method": "linear", "align_corners": False, "align_mode": 0, "data_format": "NCW"}
    return Case("linear_interp linear_interp_v2", RAMP[None, None], np.float32([[want]]), **attrs)


def shrunk(size):
    """By the float32 nearest to 0.7, which is a little less."""
    operands = {
        "X": np.ones((1, 1, 10, 10), "float32"),
        "OutSize": None,
        "SizeTensor": None,
        "Scale": np.float32([0.7]),
    }
    attrs = {"interp_method": "nearest", "align_corners": False}
    return Case("nearest_interp nearest_interp_v2", operands, np.ones((1, 1, size, size)), **attrs)


def written_at(index, want):
    operands = {"X": FOUR, "Value": np.float32([9]), "starts": np.int64([index]), "ends": np.int64([index + 1])}
    return Case("set_value_with_tensor -", operands | {"steps": [1]}, np.float32(want), axes=[0], decrease_axes=[0])


AWAY, EVEN = nearest([0, 0, 2, 3, 4, 5, 6, 7, 8, 0, 0]), nearest([0, 1, 1, 3, 3, 5, 5, 7, 7, 0, 0])
CORNERS = [
    ("2.6", backwards(3, -9, [3, 2, 1])),
    ("2.6", backwards(-9, -1, [0])),
    ("2.6", backwards(-9, -9, [])),
    ("3.0", backwards(3, -9, [3, 2, 1, 0])),
    ("3.0", backwards(-9, -9, [])),
    ("3.0", backwards(3, 2**31 - 1, [])),
    ("3.0", written_at(-1, [0, 1, 2, 3])),
    ("3.0", written_at(-2, [0, 1, 9, 3])),
    ("3.0", Case("round", HALVES, np.float32([1, -1, 3]))),
    ("3.1", Case("round", HALVES, np.float32([0, 0, 2]))),
    ("3.0", Case("hardshrink", HALVES, np.float32([0, 0, 2.5]))),
    ("3.1", Case("hardshrink", HALVES, HALVES)),
    ("2.6", AWAY),
    ("3.1", AWAY),
    ("3.2", EVEN),
    ("2.6", nearest([2, 1, 2, 3, 4, 5, 6, 7, 8, 8, 8], "reflection")),
    ("3.2", linear([0], out_w=1)),
    ("3.3", linear([6], out_w=1)),
    ("3.3", linear([4.5], scale=[0.1])),
    ("3.2", shrunk(7)),
    ("3.3", shrunk(6)),
]


@pytest.mark.parametrize(("version", "case"), CORNERS, ids=[f"{case.types['json']}-{at}" for at, case in CORNERS])
def test_a_corner_follows_the_paddle_that_saved_it(forge, version, case):
    case.check(forge.mapped(case.saved_by(version), *case.inputs.values()))


@pytest.mark.parametrize("to", ["native", "openvino"])
def test_ties_of_a_nearest_sample_reach_each_output(forge, to):
    AWAY.check(forge.files(AWAY.saved_by("2.6"), to=to)(*AWAY.inputs.values()))


@pytest.mark.parametrize("to", ["native", "onnx", "openvino"])
def test_a_grid_with_both_corners_on_one_pixel_is_nan(forge, to):
    theta = np.float32([[[1, 0, 0.5], [0, 1, 0]]])
    case = Case("affine_grid", {"Theta": theta, "output_shape": [1, 1, 1, 2]}, np.full((1, 1, 2, 2), np.nan), "Output")
    case.check(forge.files(case.saved_by("3.3"), to=to)(theta))


@pytest.mark.parametrize("to", ["onnx", "openvino"])
def test_a_resize_that_keeps_an_open_size_copies(forge, to):
    attrs = {"interp_method": "linear", "align_corners": False, "scale": [1.05], "data_format": "NCW"}
    built = forge.files(pdmodel([op("linear_interp_v2", "x", "y", **attrs)], {"x": (1, 1, -1)}, "y"), to=to)
    np.testing.assert_array_equal(built(RAMP[None, None]), [[RAMP]])
    np.testing.assert_allclose(built(np.arange(20, dtype="float32")[None, None])[0, 0, :20], np.arange(20) / 1.05, 1e-5)
