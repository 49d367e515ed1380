"""Models of quantisation-aware training, against NumPy. Their steps are powers of two, so the results are exact."""

import numpy as np
import pytest

from tests.support.building import assert_identical
from tests.support.formats import paddle_references, tensorflow_references
from tests.support.formats.paddle_building import op, pdmodel
from tests.support.formats.tensorflow_files import const, frozen, node, placeholder

RANDOM = np.random.default_rng(0)
IMAGE = (RANDOM.integers(-700, 700, (1, 6, 6, 6)) / 128).astype("float32")
FILTERS, STEPS = RANDOM.integers(-127, 128, (3, 3, 6, 8)), 2.0 ** RANDOM.integers(-8, -5, 8)


def check(built, wanted):
    assert_identical(built(IMAGE) + np.float32(0), wanted.astype("float32") + np.float32(0))
    assert built.manifest.to != "native" or "integer_conv" in built.kernels


@pytest.mark.parametrize("to", ["native", "onnx", "openvino"])
def test_tensorflows_fake_quantisers_give_an_integer_convolution(forge, to):
    members = [
        placeholder("x", IMAGE.shape),
        node("rounded FakeQuantWithMinMaxArgs x", min=-100 / 32, max=155 / 32),
        *map(const, ("w", "low", "high"), map(np.float32, ((FILTERS + 0.25) * STEPS, -127 * STEPS, 127 * STEPS))),
        node("filters FakeQuantWithMinMaxVarsPerChannel w low high", narrow_range=True),
        node("y Conv2D rounded filters", strides=[1, 1, 1, 1], padding="SAME"),
    ]
    rounded = np.floor(IMAGE * 32 + 0.5).clip(-100, 155) / 32
    wanted = tensorflow_references.conv(rounded, (FILTERS + 0.0).clip(-127, 127) * STEPS)
    check(forge.files(frozen(*members), to=to), wanted)


@pytest.mark.parametrize("to", ["native", "onnx", "openvino"])
def test_paddles_quantisers_give_an_integer_convolution(forge, to):
    filters = FILTERS.transpose(3, 2, 0, 1).astype("float32")
    ops = [
        op("quantize_linear", {"X": "x", "Scale": "range"}, {"Y": "steps"}, quant_axis=-1),
        op("dequantize_linear", {"X": "steps", "Scale": "range"}, {"Y": "rounded"}, quant_axis=-1),
        op("dequantize_linear", {"X": "w", "Scale": "ranges"}, {"Y": "filters"}, quant_axis=0),
        op("conv2d", {"Input": "rounded", "Filter": "filters"}, {"Output": "y"}, strides=[1, 1], paddings=[1, 1]),
    ]
    weights = {"range": np.float32([127 / 32]), "ranges": np.float32(127 * STEPS), "w": filters}
    rounded = np.rint(IMAGE * 32).clip(-128, 127) / 32
    wanted = paddle_references.convolution(rounded, filters * STEPS[:, None, None, None], 1, [(1, 1)] * 2)
    check(forge.files(pdmodel(ops, {"x": IMAGE}, "y", weights), to=to), wanted)
