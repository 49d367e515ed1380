"""Quantised and compressed TFLite models, against the integer arithmetic that their specification gives."""

# ruff: noqa: E501

import io

import numpy as np
import onnx
import onnxruntime
import pytest

from opforge.errors import InputError
from tests.support.building import values
from tests.support.formats.tflite_cases import Case, conv, depthwise, softmax, spread, window, windows
from tests.support.formats.tflite_files import Graph, Tensor, constant, fed, files

X, FILTERS = values((1, 5, 6, 4), "int8") * 2, values((3, 2, 3, 4), "int8", 1)
PLANES, TABLE, BIAS = values((1, 3, 3, 4), "int8", 2), values((3, 4), "int8", 3), np.int32([900, -2000, 40])
X_SCALE, X_ZERO, SCALES = 0.05, -7, np.array([0.011, 0.017, 0.006])
REAL_X, REAL_BIAS, FLOATS = (X - float(X_ZERO)) * X_SCALE, BIAS * X_SCALE * SCALES, values((2, 4))
REAL_FILTERS, REAL_TABLE = FILTERS * SCALES[:, None, None, None], TABLE * SCALES[:, None]


def unsigned(array):
    return (array.astype("int32") + 128).astype("uint8")


def image():
    return fed(X).quantized(X_SCALE, X_ZERO)


def per_channel(array):
    return constant(array).quantized(SCALES)


def bias(array=BIAS):
    return constant(array).quantized(X_SCALE * SCALES)


def quantized(op_type, real, scale, zero_point, *operands, dtype="int8", **options):
    limits, graph = np.iinfo(dtype), Graph()
    want = np.clip(np.round(real / scale) + zero_point, limits.min, limits.max).astype(dtype)
    out = Tensor(dtype, want.shape).quantized(scale, zero_point)
    return Case(graph.giving(graph.op(op_type, *operands, out=out, **options)), [want])


def floating(op_type, real, *operands, **options):
    graph = Graph()
    return Case(graph.giving(graph.op(op_type, *operands, **options)), [real.astype("float32")])


def expanded(op_type, stored, real):
    """Weights that an op of their own makes floats of."""
    graph = Graph()
    weights = graph.op(op_type, stored, out=Tensor(shape=real.shape))
    x = values(real.shape)
    return Case(graph.giving(graph.op("ADD", fed(x), weights)), [(x + real).astype("float32")])


def nibbles(array):
    pairs = array.reshape(-1, 2).view("uint8") & 15
    return constant(pairs[:, 0] | pairs[:, 1] << 4, type="int4", shape=array.shape)


def sparse_level(segments, indices):
    members = {"array_segments_type": 1, "array_segments": {"values": segments}}
    return {"format": "SPARSE_CSR", **members, "array_indices_type": 3, "array_indices": {"values": indices}}


# A 4x4 matrix of 2x2 blocks, without the lower left one.
BLOCKS = {
    "traversal_order": [0, 1, 2, 3],
    "block_map": [0, 1],
    "dim_metadata": [{"dense_size": 2}, sparse_level([0, 2, 3], [0, 1, 1]), {"dense_size": 2}, {"dense_size": 2}],
}
DENSE = np.array([[1, 2, 5, 6], [3, 4, 7, 8], [0, 0, 9, 10], [0, 0, 11, 12]])

# fmt: off
INTEGER = {
    "conv per channel": quantized("CONV_2D", np.clip(conv(REAL_X, REAL_FILTERS, (2, 1)) + REAL_BIAS, 0, 6), 0.04, -100, image(), per_channel(FILTERS), bias(), **window(2, 1, "SAME", "RELU6")),
    "conv uint8": quantized("CONV_2D", conv(REAL_X, (FILTERS + 8.0) * 0.01) + BIAS * X_SCALE * 0.01, 0.1, 120, fed(unsigned(X)).quantized(X_SCALE, X_ZERO + 128), constant(unsigned(FILTERS)).quantized(0.01, 120), constant(BIAS).quantized(X_SCALE * 0.01), dtype="uint8", **window()),
    "conv int16": quantized("CONV_2D", conv(X * X_SCALE, REAL_FILTERS) + REAL_BIAS, 0.01, 0, fed(X.astype("int16")).quantized(X_SCALE), per_channel(FILTERS), bias(BIAS.astype("int64")), dtype="int16", **window()),
    "conv int4": quantized("CONV_2D", conv(REAL_X, FILTERS // 8 * SCALES[:, None, None, None]) + REAL_BIAS, 0.03, 0, image(), nibbles(FILTERS // 8).quantized(SCALES), bias(), **window()),
    "bias with a wrong scale": quantized("CONV_2D", conv(REAL_X, REAL_FILTERS) + REAL_BIAS, 0.1, 0, image(), per_channel(FILTERS), constant(BIAS).quantized([1, 1, 1]), **window()),
    "depthwise": quantized("DEPTHWISE_CONV_2D", depthwise(REAL_X, PLANES * [0.01, 0.02, 0.005, 0.015]), 0.1, 3, image(), constant(PLANES).quantized([0.01, 0.02, 0.005, 0.015], axis=3), np.zeros(4, "int32"), **window(depth_multiplier=1)),
    "transposed conv": quantized("TRANSPOSE_CONV", spread(REAL_X, REAL_FILTERS, (2, 2), (0, 0), (10, 12)) + REAL_BIAS, 0.1, 3, [1, 10, 12, 3], per_channel(FILTERS), image(), bias(), **window(2, 2)),
    "dense": quantized("FULLY_CONNECTED", REAL_X.reshape(-1, 4) @ REAL_TABLE.T + REAL_BIAS, 0.05, 9, image(), per_channel(TABLE), bias()),
    "matmul": quantized("BATCH_MATMUL", REAL_X @ (TABLE.T - 3.0) * 0.01, 0.05, 9, image(), fed(TABLE).quantized(0.01, 3), adj_y=True),
    "add": quantized("ADD", np.maximum(REAL_X + (TABLE[0] - 5.0) * 0.031, 0), 0.07, -20, image(), constant(TABLE[0]).quantized(0.031, 5), fused_activation_function="RELU"),
    "average pool": quantized("AVERAGE_POOL_2D", windows(REAL_X, (3, 3), (1, 1), "VALID").mean((0, 1)), X_SCALE, X_ZERO, image(), **window(1, 1, "VALID", filter_height=3, filter_width=3)),
    "mean": quantized("MEAN", REAL_X.mean((1, 2)), 0.01, 4, image(), [1, 2]),
    "softmax": quantized("SOFTMAX", softmax(REAL_X), 1 / 256, -128, image(), beta=1.0),
    "pad": quantized("PAD", np.pad(REAL_X, 1), X_SCALE, X_ZERO, image(), [[1, 1]] * 4),
    "reverse copies": quantized("REVERSE_V2", X[:, ::-1] - 3.0, 1, 3, image(), [1]),
    "maximum compares the integers": quantized("MAXIMUM", np.maximum(X, TABLE[0]) * 0.5, 0.5, 0, image(), constant(TABLE[0]).quantized(0.031, 5)),
    "reshape copies": quantized("RESHAPE", X.ravel(), 1, 0, image(), [-1]),
    "gather": quantized("GATHER", TABLE[[2, 0]] * 0.5, 0.5, 0, constant(TABLE).quantized(0.5), fed([2, 0])),
    "quantize": quantized("QUANTIZE", FLOATS, 0.02, 10, fed(FLOATS)),
    "requantize": quantized("QUANTIZE", REAL_X, 0.07, 128, image(), dtype="uint8"),
}
FLOATING = {
    "dequantize": floating("DEQUANTIZE", REAL_X, image()),
    "dynamic range": floating("FULLY_CONNECTED", FLOATS @ REAL_TABLE.T + 1, fed(FLOATS), per_channel(TABLE), [1.0] * 3),
    "dynamic range labelled uint8": floating("FULLY_CONNECTED", FLOATS @ TABLE.T * 0.01, fed(FLOATS), constant(TABLE.view("uint8")).quantized(0.01), None),
    "dynamic range conv": floating("CONV_2D", conv(REAL_X, REAL_FILTERS), fed(REAL_X.astype("float32")), per_channel(FILTERS), [0.0] * 3, **window()),
    "embedding": floating("EMBEDDING_LOOKUP", TABLE[[2, 0]] * 0.01, fed([2, 0]), constant(TABLE).quantized(0.01)),
    "embedding per row": floating("EMBEDDING_LOOKUP", REAL_TABLE[[2, 0]], fed([2, 0]), per_channel(TABLE)),
    "float16": expanded("DEQUANTIZE", FLOATS.astype("float16"), FLOATS.astype("float16")),
    "int8 per column": expanded("DEQUANTIZE", constant(TABLE.T).quantized(SCALES, [1, 2, 3], axis=1), (TABLE.T - [1, 2, 3]) * SCALES),
    "sparse blocks": expanded("DENSIFY", constant(np.arange(1, 13, dtype="float32"), shape=(4, 4), sparsity=BLOCKS), DENSE),
}
# fmt: on


def assert_within_a_rare_step(got, want):
    """Floats and integers round differently only near a tie."""
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    steps = np.abs(got.astype("int32") - want)
    assert steps.max() <= 1
    assert steps.mean() < 0.03


@pytest.mark.parametrize("name", INTEGER)
def test_integer_op(forge, name):
    case = INTEGER[name]
    assert_within_a_rare_step(forge.mapped(case.files, *case.inputs), case.want[0])


@pytest.mark.parametrize("name", FLOATING)
def test_compressed_weights(forge, name):
    FLOATING[name].check(forge, to="onnx", verify=False)


@pytest.mark.parametrize("to", ["native", "openvino"])
def test_ports_are_integers_with_their_scales(forge, to):
    case = INTEGER["conv per channel"]
    built = forge.files(case.files, to=to)
    assert_within_a_rare_step(built(*case.inputs), case.want[0])
    ports = [(port.dtype, port.scale, port.zero_point) for port in (*built.manifest.inputs, *built.manifest.outputs)]
    assert ports == [("int8", pytest.approx(X_SCALE), X_ZERO), ("int8", pytest.approx(0.04), -100)]


@pytest.mark.parametrize("to", ["native", "onnx", "openvino"])
def test_float_ports_take_and_give_real_values(forge, to):
    case = INTEGER["mean"]
    name = forge.files(case.files, to="onnx", verify=False).manifest.inputs[0].name
    built = forge.files(case.files, to=to, inputs=[{"name": name, "dtype": "float32"}], output_dtype="float32")
    np.testing.assert_allclose(built(REAL_X.astype("float32")), REAL_X.mean((1, 2)), atol=0.0051)
    assert [port.scale for port in (*built.manifest.inputs, *built.manifest.outputs)] == [None, None]


def full_range_network():
    """Pairs of its products pass 2**15, and its second layer is one that ONNX Runtime's optimiser reshapes."""
    x, graph = np.full((1, 2, 2, 16), 120, "int8"), Graph()
    filters, table, zeros = np.full((16, 1, 1, 16), 127, "int8"), np.full((3, 16), 127, "int8"), np.zeros(16, "int32")
    real, inner, last = (Tensor("int8").quantized(scale) for scale in (1, 16, 256))
    graph.op("QUANTIZE", fed(x.astype("float32")), out=real)
    graph.op("CONV_2D", real, constant(filters).quantized(1 / 127), zeros, out=inner, **window())
    graph.op("FULLY_CONNECTED", inner, constant(table).quantized(1 / 127), zeros[:3], out=last, keep_num_dims=True)
    return Case(graph.giving(last), [x[..., :3]])


@pytest.mark.parametrize("opset", [13, 21])
def test_onnx_runtime_stays_exact_with_its_optimisations(forge, opset):
    case = full_range_network()
    session = onnxruntime.InferenceSession(forge.files(case.files, to="onnx", opset=opset).folder / "model.onnx")
    np.testing.assert_array_equal(session.run(None, {"t0": case.inputs[0]}), case.want, strict=True)


def test_openvino_stays_exact_with_full_range_weights(forge):
    full_range_network().check(forge, to="openvino")


def test_openvino_loads_a_constant_times_quantised_weights(forge):
    graph, state, table, x = Graph(), values((1, 32)), values((48, 32), "int8"), values((1, 48))
    scales = np.linspace(0.001, 0.002, 48)
    product = graph.op("FULLY_CONNECTED", state, constant(table).quantized(scales), None)
    want = (x + state @ table.T * scales).astype("float32")
    Case(graph.giving(graph.op("ADD", fed(x), product)), [want]).check(forge, to="openvino")


def test_exported_weights_are_integers_right_before_their_op(forge):
    built = forge.files(INTEGER["depthwise"].files, to="onnx", verify=False)
    graph = onnx.load(built.folder / "model.onnx").graph
    (convolution,) = (node for node in graph.node if node.op_type == "Conv")
    (weights,) = (node for node in graph.node if node.output[0] == convolution.input[1])
    (stored,) = (tensor for tensor in graph.initializer if tensor.name == weights.input[0])
    assert (weights.op_type, stored.data_type, stored.dims) == ("DequantizeLinear", stored.UINT8, [4, 1, 3, 3])


def test_a_cut_takes_the_inner_integers(forge):
    graph = Graph()
    inner = graph.op("QUANTIZE", fed(FLOATS), out=Tensor("int8").quantized(0.5, 3).having(name="inner"))
    model = files(graph.giving(graph.op("DEQUANTIZE", inner)))
    got = forge.mapped(model, TABLE[:2], inputs=[{"name": "inner"}])
    np.testing.assert_array_equal(got, (TABLE[:2] - 3) * 0.5)


def test_a_sample_may_be_as_far_off_as_rounding_explains_and_no_further(forge):
    """Halving makes ties, which LiteRT rounds away from zero. The difference then magnifies that step 8 times."""
    x, graph = np.arange(1, 101, dtype="int8"), Graph()
    whole = fed(x).quantized(1)
    halved = graph.op("QUANTIZE", whole, out=Tensor("int8").quantized(2))
    graph.giving(graph.op("SUB", halved, whole, out=Tensor("int8").quantized(1 / 8)))

    def verified(want):
        sample = io.BytesIO()
        np.savez(sample, input_0=x, output_0=want)
        return forge.files(files(graph) | {"sample.npz": sample.getvalue()}, to="onnx").manifest.verification

    assert verified(x % 2 * 8).covers == "source"
    with pytest.raises(InputError, match="differs from"):
        verified(x % 2 * 8 + 40)
