"""What each `precision` makes of a transposed convolution."""

import numpy as np
import pytest

from tests.support.building import parse_model
from tests.workers.precision.helpers import build, op_counts, relative_error, samples, source_outputs

MAPS = samples(6, 1, 4, 5, 5)
# So far apart that one scale for all the channels would leave nothing of the first.
GAINS = np.geomspace(1e-3, 1, 4, dtype="float32")


def upsampler(attrs="strides=[2,2]", filters=(4, 4, 2, 2)):
    nodes = f"[up] a = ConvTranspose<{attrs}>(x, w) s = Add(a, b) y = BatchNormalization(s, gain, gain, gain, one)"
    weights = {"w": filters, "b": (1, 4, 1, 1), "gain": GAINS, "one": np.ones(4, "float32")}
    return parse_model(f"net (float[1,4,5,5] x) => (y) {{ {nodes} }}", **weights)


def worst_channel(built, model):
    got, want = np.stack(list(map(built, MAPS))), source_outputs(model, MAPS)
    return max(relative_error(got[:, :, channel], want[:, :, channel]) for channel in range(4))


@pytest.mark.parametrize("to", ["native", "onnx", "openvino"])
def test_every_channel_of_every_output_is_near_the_source(forge, to):
    built = build(forge, model := upsampler(), MAPS, to=to, precision="int8")
    assert (built.manifest.verification.status, built.manifest.accuracy.float_nodes) == ("passed", [])
    assert 1e-4 < worst_channel(built, model) < 0.02
    if to == "onnx":
        assert not op_counts(built).keys() & {"Add", "BatchNormalization"}
    if to == "native":
        assert any(each.startswith("integer_") for each in built.kernels)


@pytest.mark.parametrize(
    "attrs", ["strides=[2,2], pads=[1,1,1,1], output_padding=[1,1]", "dilations=[2,1]", "strides=[4,3]"]
)
def test_other_windows(forge, attrs):
    built = build(forge, model := upsampler(attrs, (4, 4, 3, 3)), MAPS, to="onnx", precision="int8")
    assert 1e-4 < worst_channel(built, model) < 0.02


@pytest.mark.parametrize(
    ("precision", "arrays", "groups", "reason"),
    [
        ("int8", None, 1, "needs a data set"),
        ("int8", MAPS, 2, "has groups"),
        ("int4", MAPS, 1, "only matrices"),
        ("bfloat16", None, 1, "only int8"),
    ],
)
def test_one_that_stays_in_float_says_why(forge, precision, arrays, groups, reason):
    model = upsampler(f"group={groups}", (4, 4 // groups, 2, 2))
    built = build(forge, model, arrays, to="onnx", precision=precision)
    assert reason in built.manifest.accuracy.layers[0].reason
    assert worst_channel(built, model) < 1e-5


@pytest.mark.parametrize(("stride", "size", "most"), [(2, 4, 0.05), (1, 1, 1.05)])
def test_bias_correction_takes_the_mean_error_away_or_leaves_it(forge, stride, size, most):
    """Nearly all weights round down by 0.45. Of one pixel, each result has one tap, though the stride suggests four."""
    w = np.full((64, 3, 2, 2), 0.45, "float32")
    w[0] = 127
    nodes = f"y = ConvTranspose<strides=[{stride},{stride}]>(x, w)"
    model = parse_model(f"net (float[1,64,{size},{size}] x) => (y) {{ {nodes} }}", w=w)
    xs = np.random.default_rng(0).random((16, 1, 64, size, size), "float32")
    built = build(forge, model, xs, to="onnx", precision="int8")
    assert abs(np.mean(list(map(built, xs)) - source_outputs(model, xs))) < most * (63 * 0.45 * 0.5)
