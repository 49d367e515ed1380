import ml_dtypes
import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from ops.backends.cpu.gemm import microkernels
from tests.support.building import RUNNABLE_TARGETS, assert_identical, parse_model
from tests.support.quantized import Quantized, integer_products, qdq_network

# Rows that differ only in their instruction have the same emulation.
PACKINGS = {(row.left, row.kr, row.tile_product): row for row in microkernels.MICROKERNELS if row.right == "int8"}


def check_products(forge, **options):
    net, wanted = integer_products()
    built = forge.model(net.model, verify=False, **options)
    assert {"integer_matmul", "integer_conv", "integer_depthwise_conv", "vector"} >= set(built.kernels)
    net.check(built(*net.arrays), wanted)


@pytest.mark.parametrize("target", RUNNABLE_TARGETS)
def test_sums_are_exact_with_each_instruction_that_this_cpu_has(forge, target):
    check_products(forge, target=target)


@pytest.mark.parametrize("row", PACKINGS.values(), ids=lambda row: row.name)
def test_sums_are_exact_with_each_microkernel_emulated(forge, monkeypatch, row):
    monkeypatch.setattr(microkernels, "MICROKERNELS", [row.emulated(), PACKINGS["int16", 1, ""]])
    check_products(forge)


@pytest.mark.parametrize(("target", "dtype"), list(zip(RUNNABLE_TARGETS, ["int8", "uint8"] * 9, strict=False)))
def test_a_qdq_network_gives_onnx_runtimes_bits(forge, target, dtype):
    net = qdq_network(dtype)
    built = forge.model(net.model, target=target, verify=False)
    kernels = set(built.kernels) - {"integer_winograd_conv"}
    assert {"integer_matmul", "integer_conv", "integer_depthwise_conv", "vector"} == kernels
    net.check(built(*net.arrays))


@pytest.mark.parametrize("target", RUNNABLE_TARGETS)
def test_a_quantiser_ties_to_even_and_saturates(forge, target):
    steps = np.float32([*np.arange(-300, 300, 0.5), -np.inf, np.inf, -1e30, 1e30, 2**31, 40_000, -70_000])
    net, wanted = Quantized(), []
    for dtype, zero_point, count in (("uint8", 7, None), ("int8", -8, None), ("int8", 1, 9), ("int16", 3, None)):
        x, limits = steps[-(count or 0) :], np.iinfo(dtype)
        net.outputs.append(net.op("QuantizeLinear", net.given(x / 4), *net.grid(0.25, zero_point, dtype)))
        wanted.append((np.rint(x) + zero_point).clip(limits.min, limits.max).astype(dtype))
    net.check(forge.model(net.finished(), target=target, verify=False)(*net.arrays), wanted)


def test_a_large_sum_saturates_a_fine_grid(forge):
    net = Quantized()
    x = net.op("DequantizeLinear", net.input((4, 64), "int8"), *net.grid(1, 0, "int8"))
    net.outputs.append(net.rounded(net.op("MatMul", x, net.quantized_weights(64, 64, axis=1)), 2.0**-30))
    net.check([forge.model(net.finished(), verify=False)(*net.arrays)])


def test_attention_multiplies_two_quantised_activations(forge):
    net = Quantized()
    query, key, value = (net.rounded(net.input((2, 19, 12), "float32"), 2**-5, zero, "uint8") for zero in (120, 9, 200))
    scores = net.rounded(net.op("MatMul", query, net.op("Transpose", key, perm=[0, 2, 1])), 2**-1, -4)
    net.outputs.append(net.op("MatMul", scores, value))
    built = forge.model(net.finished())
    assert built.kernels.count("integer_matmul") == 2
    net.check([built(*net.arrays)])


def test_a_dynamic_zero_point_is_what_pads_the_image(forge):
    net = Quantized()
    net.op("DynamicQuantizeLinear", net.input((1, 6, 7, 7), "float32"))
    net.model.graph.node[0].output.extend(["scale", "zero"])
    net.outputs.append(net.op("ConvInteger", "t0", net.constant(net.drawn((5, 6, 3, 3), "int8")), "zero", pads=[1] * 4))
    built = forge.model(net.finished())
    assert "integer_conv" in built.kernels
    net.check([built(*net.arrays)])


def test_qlinear_products_run_in_integers(forge):
    net = Quantized()
    x, y, w = net.grid(2**-3, 100, "uint8"), net.grid(8, 5, "uint8"), net.grid([2**-4, 2**-3] * 3, [0] * 6, "int8")
    filters, bias = net.constant(net.drawn((6, 5, 3, 3), "int8")), net.constant(np.arange(6, dtype="int32") * 999)
    image = net.op("QLinearConv", net.input((1, 5, 6, 8), "uint8"), *x, filters, *w, *y, bias, pads=[1] * 4)
    matrix = net.constant(net.drawn((8, 6), "int8"))
    net.outputs.append(net.op("QLinearMatMul", image, *y, matrix, *w, *net.grid(256, 128, "uint8")))
    built = forge.model(net.finished())
    assert {"integer_conv", "integer_matmul"} <= set(built.kernels)
    # ONNX Runtime's own sums saturate on a CPU without VNNI.
    wanted = ReferenceEvaluator(net.model).run(None, {net.model.graph.input[0].name: net.arrays[0]})
    net.check([built(*net.arrays)], wanted)


@pytest.mark.parametrize(("rows", "bits"), [(1, 4), (20, 4), (20, 8)])
def test_weights_beside_float_activations_keep_their_size(forge, rows, bits):
    net, random = Quantized(), np.random.default_rng(0)
    integers = random.integers(-(2 ** (bits - 1)), 2 ** (bits - 1), (1023, 200))
    scales = 2.0 ** random.integers(-4, -2, (32, 200))
    stored = net.constant(integers.astype(ml_dtypes.int4 if bits == 4 else "int8"))
    weights = net.op("DequantizeLinear", stored, net.constant(scales.astype("float32")), axis=0, block_size=32)
    x = random.integers(-4, 4, (rows, 1023)).astype("float32")
    built = forge.model(net.ending_in(net.op("MatMul", net.given(x), weights)), verify=False)
    assert_identical(built(x), (x @ (integers * scales.repeat(32, 0)[:1023])).astype("float32"))
    assert (built.folder / built.manifest.library).stat().st_size < integers.size * bits / 8 + 80_000


def test_quantised_filters_and_tables_stay_integers_beside_floats(forge):
    net = Quantized()
    net.outputs.append(net.conv(net.input((1, 64, 5, 6), "float32"), 64, 96, 3))
    net.outputs.append(net.op("Gather", net.quantized_weights(900, 64), net.given(np.array([899, -900, 5]))))
    built = forge.model(net.finished(), verify=False)
    net.check(built(*net.arrays))
    assert (built.folder / built.manifest.library).stat().st_size < 1.5 * net.model.ByteSize()


@pytest.mark.parametrize(
    "text,shape,dtype",
    [
        ("g (uint8[8, 64] x, int8[64, 16] w) => (y) { y = QLinearMatMul(x, s, u, w, s, i, large, u) }", None, None),
        ("g (int8[1, 16, 6, 6] x) => (y) { y = ConvInteger(x, w) }", (8, 16, 3, 3), "uint8"),
    ],
)
def test_the_oracle_does_not_saturate_on_operands_of_two_signs(forge, text, shape, dtype):
    scales = {"s": np.float32(1), "large": np.float32(2000), "u": np.uint8(128), "i": np.int8(0)}
    model = parse_model(text, **{"w": np.full(shape, 250, dtype)} if shape else scales)
    assert forge.model(model).manifest.verification.status == "passed"


@pytest.mark.parametrize(("others", "kernel"), [(2.0**-7, "integer_conv"), (2.0**-110, "direct_conv")])
def test_a_few_dead_filters_do_not_keep_a_layer_in_floats(forge, others, kernel):
    net, scales = Quantized(), [2.0**-112, 2.0**-140, *[others] * 6]
    x = net.op("DequantizeLinear", net.input((1, 16, 4, 4), "uint8"), *net.grid(2.0**-4, 9, "uint8"))
    integers = net.constant(net.drawn((8, 16, 1, 1), "int8"))
    weights = net.op("DequantizeLinear", integers, *net.grid(scales, [0] * 8, "int8"), axis=0)
    net.outputs.append(net.op("Conv", x, weights))
    built = forge.model(net.finished())
    assert kernel in built.kernels
    net.check([built(*net.arrays)])


def transposed(net, shape, filters, window, zero_point=0, **attrs):
    x = net.op("DequantizeLinear", net.input(shape, "int8"), *net.grid(2.0**-4, -9, "int8"))
    weights = net.quantized_weights(shape[1], filters, *window, axis=1, zero_point=zero_point)
    bias = net.constant(net.drawn(filters * attrs.get("group", 1), "float32"))
    net.outputs.append(net.op("ConvTranspose", x, weights, bias, **attrs))


@pytest.mark.parametrize("target", RUNNABLE_TARGETS)
def test_transposed_convolutions_run_in_integers(forge, target):
    net = Quantized()
    transposed(net, (1, 24, 5, 7), 19, (2, 2), strides=[2, 2])
    transposed(net, (2, 16, 4, 3), 9, (4, 4), strides=[2, 2], pads=[1] * 4)
    transposed(net, (1, 5, 3, 6), 1, (3, 5), strides=[2, 3], pads=[1, 2, 1, 1], output_padding=[1, 1])
    transposed(net, (1, 18, 6), 8, (1,), strides=[2], output_padding=[1])
    transposed(net, (1, 7, 4, 4), 5, (3, 3), auto_pad="SAME_UPPER")
    built = forge.model(net.finished(), target=target, verify=False)
    assert set(built.kernels) <= {"integer_conv_transpose", "vector"}
    net.check(built(*net.arrays))


def test_other_transposed_convolutions_stay_in_floats(forge):
    net = Quantized()
    transposed(net, (1, 4, 3, 3), 3, (3, 3), strides=[2, 2])
    transposed(net, (1, 4, 3, 3), 3, (2, 2), strides=[2, 2], group=2)
    transposed(net, (1, 4, 3, 3), 3, (2, 2), dilations=[2, 2])
    transposed(net, (1, 4, 3, 3), 3, (2, 2), zero_point=5)
    built = forge.model(net.finished(), verify=False)
    assert "integer_conv_transpose" not in built.kernels
    net.check(built(*net.arrays))


def test_a_transposed_convolution_of_bytes_is_exact_at_each_size(forge):
    net = Quantized()
    transposed(net, (1, 16, 3, 3), 10, (4, 4), strides=[2, 2], pads=[1] * 4)
    for axis, name in ((2, "h"), (3, "w")):
        net.model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = name
    built = forge.model(net.finished(), dims={"h": {"max": 9}, "w": {"max": 20}})
    assert "integer_conv_transpose" in built.kernels
    for size in ((1, 1), (9, 20), (2, 7)):
        net.arrays = [net.drawn((1, 16, *size), "int8")]
        net.check([built(*net.arrays)])
