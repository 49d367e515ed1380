"""The options that change an artifact's inputs and outputs, against NumPy."""

from dataclasses import replace

import numpy as np
import pytest

from opforge import ConvertOptions, InputError
from ops.plugins import load_registry
from tests.support.building import parse_model, run_onnxruntime, values
from tests.support.models import assert_matches, classifier
from workers.graph.model import Model
from workers.graph.ports import with_ports
from workers.graph.saving import skeleton
from workers.graph.types import TensorType

MEAN, STD = [104, 117, 123], [58, 57.5, 57]
CAMERA = {"dtype": "uint8", "layout": "NHWC", "reverse_channels": True, "mean": MEAN, "std": STD}
PIXELS = np.random.default_rng(0).integers(0, 256, (2, 5, 8, 3), "uint8")
NORMALISED = ((PIXELS[..., ::-1] - np.float32(MEAN)) / np.float32(STD)).transpose(0, 3, 1, 2)


def negation(port, opset=21):
    return parse_model(f"g ({port} x) => (y) {{ y = Neg(x) }}", opset)


@pytest.mark.parametrize("to", ["native", "onnx", "openvino"])
def test_an_artifact_takes_a_cameras_pixels(forge, to):
    inputs = [{"name": "image", "shape": [2, 3, 5, 8], "preprocess": CAMERA}]
    built = forge.model(classifier(), to=to, inputs=inputs, output_dtype="float64")
    (image,), (scores,) = built.manifest.inputs, built.manifest.outputs
    assert (image.name, image.shape, image.dtype, scores.name) == ("image", [2, 5, 8, 3], "uint8", "scores")
    assert_matches(built(PIXELS), [run_onnxruntime(classifier(), NORMALISED)[0].astype("float64")])


@pytest.mark.parametrize(
    ("port", "steps", "given", "seen"),
    [
        ("float[N,3,H,W]", CAMERA, PIXELS, NORMALISED),
        ("float[2,5,8,3]", CAMERA, PIXELS, NORMALISED.transpose(0, 2, 3, 1)),
        ("float[2,5,8,3]", CAMERA | {"layout": "NCHW"}, PIXELS.transpose(0, 3, 1, 2), NORMALISED.transpose(0, 2, 3, 1)),
        ("float16[2,3,5,8]", CAMERA, PIXELS, NORMALISED.astype("float16")),
        ("float[5,8,3]", {"reverse_channels": True}, PIXELS[0] * np.float32(1), PIXELS[0, ..., ::-1] * np.float32(1)),
        ("float[7]", {"dtype": "int16", "std": 4}, np.arange(7, dtype="int16"), np.arange(7, dtype="float32") / 4),
        ("int32[2,3,5,8]", {"dtype": "uint8", "layout": "NHWC"}, PIXELS, PIXELS.transpose(0, 3, 1, 2).astype("int32")),
    ],
)
def test_preprocessing_finds_the_channels(forge, port, steps, given, seen):
    built = forge.model(negation(port, 9), to="onnx", inputs=[{"name": "x", "preprocess": steps}])
    assert_matches(built(given), [-seen])


def test_preprocessing_quantises_for_a_quantised_input():
    port = TensorType("int8", (2, 5, 8, 3), 0.02, -10)
    source = Model({"x": port}, [], ["x"], {}, {"": 21}, {"x": port})
    options = ConvertOptions.model_validate({"inputs": [{"name": "x", "preprocess": CAMERA}]})
    model = with_ports(source, options, replace(load_registry().formats["onnx"], channels_last=True))
    assert model.inputs["x"] == TensorType("uint8", (2, 5, 8, 3))
    want = np.clip(np.rint(NORMALISED.transpose(0, 2, 3, 1) / np.float32(0.02)) - 10, -128, 127)
    np.testing.assert_array_equal(run_onnxruntime(skeleton(model), PIXELS)[0], want)


@pytest.mark.parametrize("to", ["native", "onnx"])
def test_dtypes_cast_inputs_and_the_outputs_named(forge, to):
    model = parse_model("g (float[3] x) => (a, b, x) { a = Neg(x) b = Mul(a, a) }")
    built = forge.model(model, to=to, inputs=[{"name": "x", "dtype": "int8"}], output_dtype={"a": "half"})
    a, b, x = built(np.array([1, -2, 100], "int8"))
    assert [each.dtype.name for each in (a, b, x)] == ["float16", "float32", "float32"]
    assert [each.tolist() for each in (a, b, x)] == [[-1, 2, -100], [1, 4, 10_000], [1, -2, 100]]
    assert forge.model(model, to=to, output_dtype="int32")(values(3))[2].tolist() == values(3).astype(int).tolist()


@pytest.mark.parametrize(
    ("port", "options", "complaint"),
    [
        ("float[1,3,8,8]", {"mean": [1, 2]}, r'preprocess: input "x" has the shape \[1, 3, 8, 8\]; give "mean"'),
        ("float[1,3,8,8]", {"mean": [1, 2, 3], "std": [1, 2]}, "one for each channel"),
        ("float[3,8]", {"layout": "NHWC"}, "an image has four dimensions"),
        ("float[N,C,H,W]", {"reverse_channels": True}, "open channels"),
        ("int32[1,3,8,8]", {"mean": 1}, 'is int32; leave out "mean"'),
        ("float[3]", {"dtype": "byte8"}, r"preprocess\.dtype: there is no dtype"),
    ],
)
def test_preprocessing_that_does_not_fit_is_refused(forge, port, options, complaint):
    with pytest.raises(InputError, match=complaint):
        forge.model(negation(port), to="onnx", inputs=[{"name": "x", "preprocess": options}])


def test_a_cast_of_no_output_is_refused(forge):
    with pytest.raises(InputError, match='output_dtype: there is no output "yy"; did you mean y'):
        forge.model(negation("float[3]"), output_dtype={"yy": "float16"})


def quantised_negation():
    """Real values are 0.5 * (x + 3) going in, and 0.25 * (y - 10) coming out."""
    graph = """g (int8[1,4] x) => (int8[4] y) {
        t = Transpose(x) real = DequantizeLinear(t, s, z) negated = Neg(real)
        q = QuantizeLinear(negated, out_s, out_z) y = Reshape(q, flat) }"""
    return parse_model(
        graph, 13, s=np.float32(0.5), z=np.int8(-3), out_s=np.float32(0.25), out_z=np.int8(10), flat=np.int64([4])
    )


def scales_of(built):
    return [(port.dtype, port.scale, port.zero_point) for port in (*built.manifest.inputs, *built.manifest.outputs)]


@pytest.mark.parametrize("to", ["native", "onnx", "openvino"])
def test_floats_at_quantised_ports_are_real_values(forge, to):
    built = forge.model(quantised_negation(), to=to, inputs=[{"name": "x", "dtype": "float32"}], output_dtype="half")
    assert scales_of(built) == [("float32", None, None), ("float16", None, None)]
    assert built(np.float32([[1.4, -7, 0, 1000]])).tolist() == [-1.5, 7, 0, -34.5]


@pytest.mark.parametrize(
    ("dtype", "zero_points", "given", "want"),
    [
        ("int8", (-3, 10), [-3, 1, -128, 127], [10, 2, 127, -128]),
        ("uint8", (125, 138), [125, 129, 0, 255], [138, 130, 255, 0]),
        ("int32", (-3, 10), [-3, 1, -256, 256], [10, 2, 127, -128]),
    ],
)
def test_integers_at_quantised_ports_agree_with_the_manifest(forge, dtype, zero_points, given, want):
    built = forge.model(quantised_negation(), to="onnx", inputs=[{"name": "x", "dtype": dtype}], output_dtype=dtype)
    assert scales_of(built) == [(dtype, 0.5, zero_points[0]), (dtype, 0.25, zero_points[1])]
    assert built(np.array([given], dtype)).tolist() == want


def test_a_cut_at_quantised_tensors_takes_real_values(forge):
    inputs = [{"name": "t", "preprocess": {"dtype": "uint8", "mean": 100, "std": 2}}]
    built = forge.model(quantised_negation(), to="onnx", inputs=inputs, outputs=["q"], output_dtype="float64")
    assert built(np.uint8([[100], [103], [90], [0]])).ravel().tolist() == [0, -1.5, 5, 29.25]


@pytest.mark.parametrize(
    ("graph", "options", "complaint"),
    [
        ("(float[2] x) => (y) { y, a, b = DynamicQuantizeLinear(x) }", {"output_dtype": "float32"}, "model computes"),
        ("(float[2] x) => (y) { y = QuantizeLinear<axis=0>(x, two) }", {"output_dtype": "float32"}, "several scales"),
        ("(float[2] x) => (y) { y = QuantizeLinear(x, one) }", {"output_dtype": "bool"}, "bool cannot hold"),
        (
            "(int8[2] x) => (y) { y = DequantizeLinear<axis=0>(x, two) }",
            {"inputs": [{"name": "x", "dtype": "float32"}]},
            r'inputs\[0\].dtype: "x" is quantised with several scales',
        ),
    ],
)
def test_a_dtype_that_a_quantised_port_cannot_take_is_refused(forge, graph, options, complaint):
    with pytest.raises(InputError, match=complaint):
        forge.model(parse_model(f"g {graph}", one=np.float32(2), two=np.float32([1, 2])), to="onnx", **options)
