"""Nodes that a runtime or ONNX's own inference gets wrong, so the values here are written out."""

import numpy as np
import pytest

from opforge import InputError
from tests.support.building import parse_model

X = np.array([[[1, 2, 4, 8, 16]]], "float32")
DILATED = """g (float[1,1,5] x) => (mean, peak, sum) {
    mean = AveragePool<kernel_shape=[2], dilations=[2], strides=[2], auto_pad="SAME_UPPER">(x)
    peak = MaxPool<kernel_shape=[2], dilations=[2], auto_pad="SAME_LOWER">(x)
    sum = Conv<dilations=[3], auto_pad="SAME_LOWER">(x, w) }"""


@pytest.mark.parametrize("to", ["native", "onnx", "openvino"])
def test_same_padding_allows_for_the_dilation(forge, to):
    built = forge.model(parse_model(DILATED, w=np.float32([[[1, 100]]])), to=to)
    assert [each.ravel().tolist() for each in built(X)] == [[2, 5, 8], [2, 4, 8, 16, 8], [200, 400, 801, 1602, 4]]
    assert built.manifest.verification.oracle == "onnx.reference"


def test_pad_takes_int32_axes(forge):
    model = parse_model('g (float[1,1,5] x) => (y) { y = Pad(x, pads, "", axes) }', pads=[1, -2], axes=np.int32([-1]))
    assert forge.model(model)(X).ravel().tolist() == [0, 1, 2, 4]


def test_a_range_of_any_int32_is_bounded_by_max_dynamic_size(forge):
    model = parse_model("g (int32 n) => (y) { y = Range(n, step, step) }", step=np.int32(-3))
    built = forge.model(model, max_dynamic_size=9)
    assert (built.manifest.outputs[0].shape, built(np.array(4, "int32")).tolist()) == ([9], [4, 1, -2])


def test_a_size_that_shapes_a_table_is_refused_as_no_constant(forge):
    model = parse_model("g (int32 n) => (y) { y = MelWeightMatrix(n, n, n, hertz, hertz) }", hertz=np.float32(1))
    with pytest.raises(InputError) as refusal:
        forge.model(model)
    assert refusal.value.code == "not_constant"


@pytest.mark.parametrize("to", ["onnx", "openvino"])
def test_a_window_that_would_start_in_the_padding_is_dropped(forge, to):
    pool = "MaxPool<kernel_shape=[2], strides=[2], pads=[1, 1], ceil_mode=1>"
    built = forge.model(parse_model(f"g (float[1,1,5] x) => (y) {{ y = {pool}(x) }}", 22), to=to)
    assert built(X).ravel().tolist() == [1, 4, 16]


def test_openvino_keeps_the_name_of_an_input_that_is_only_dropped_out(forge):
    built = forge.model(parse_model("g (float[1,1,5] x) => (y) { y = Dropout(x) }"), to="openvino")
    assert built.manifest.verification.status == "passed"


def test_an_older_opset_keeps_the_epsilon_of_a_normalization(forge):
    model = parse_model("g (float[2,2] x) => (y) { y = MeanVarianceNormalization<axes=[1], epsilon=1.0>(x) }", 29)
    assert forge.model(model, to="onnx")(np.float32([[3, 3], [0, 2]])).tolist() == [[0, 0], [-0.5, 0.5]]


def test_an_older_opset_has_no_mean_of_scattered_values(forge):
    model = parse_model('g (float[2] x) => (y) { y = ScatterElements<reduction="mean">(x, at, x) }', 29, at=[0, 0])
    with pytest.raises(InputError, match='opset 21 has no "mean"'):
        forge.model(model, to="onnx", verify=False)
