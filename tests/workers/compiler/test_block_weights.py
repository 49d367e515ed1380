"""Weights of 4 and 8 bits in blocks, and tied ones, against NumPy and ONNX Runtime."""

import ml_dtypes
import numpy as np
import pytest
from onnx import numpy_helper

from opforge.errors import InputError
from tests.support.building import ONE_OF_EACH_WIDTH, RUNNABLE_TARGETS, parse_model, run_onnxruntime, values
from tests.support.decoders import block_weights, microsoft_model


def product(rows, depth, columns, bits=4, block_size=32, level=0, zero_points=None, bias=False):
    """The model, and its weights as floats."""
    data, scales = block_weights(columns, depth, bits, block_size)
    integers = (data[..., None] >> np.arange(0, 8, bits) & 2**bits - 1).reshape(*scales.shape, -1)
    zeros, more = np.full(scales.shape, 2 ** (bits - 1)), {}
    if zero_points == "packed":
        more["zeros"] = values((columns, -(-scales.shape[1] * bits // 8)), "int8").view("uint8")
        zeros = (more["zeros"][..., None] >> np.arange(0, 8, bits) & 2**bits - 1).reshape(columns, -1)[
            :, : scales.shape[1]
        ]
    elif zero_points:
        more["zeros"] = zeros = values(scales.shape) + 8
    names = ["zeros" if more else '""', '""', "bias"] if bias else ["zeros"] * bool(more)
    model = microsoft_model(
        f"""g (float[{rows}, {depth}] x) => (y) {{ y = com.microsoft.MatMulNBits
            <K={depth}, N={columns}, bits={bits}, block_size={block_size}, accuracy_level={level}>
            ({", ".join(["x", "w", "scales", *names])}) }}""",
        w=data,
        scales=scales,
        **more | ({"bias": np.ones(columns, "float32")} if bias else {}),
    )
    return model, ((integers - zeros[..., None]) * scales[..., None].astype("float64")).reshape(columns, -1)[:, :depth]


def in_int8(x, block_size):
    blocks = np.pad(x.reshape(-1, x.shape[-1]), [(0, 0), (0, -x.shape[-1] % block_size)]).reshape(-1, block_size)
    sizes = abs(blocks).max(1, keepdims=True)
    rounded = np.rint(blocks * (np.float32(127) / sizes)) * (sizes / 127.0)
    return rounded.reshape(*x.shape[:-1], -1)[..., : x.shape[-1]]


def check(built, x, weights, level, block_size=32, bias=0):
    want = (in_int8(x, block_size) if level == 4 else x) @ weights.T + bias
    np.testing.assert_allclose(built(x), want, atol=2e-6 * abs(want).max() * 4)


@pytest.mark.parametrize("target", RUNNABLE_TARGETS)
@pytest.mark.parametrize("bits,level", [(4, 4), (8, 4), (4, 0)])
def test_one_library_serves_any_number_of_rows(forge, target, bits, level):
    model, weights = product("2, n", 96, 70, bits, level=level)
    built = forge.model(model, target=target, dims={"n": {"max": 40}}, verify=False)
    assert "panel_matmul" in built.kernels
    for rows in (1, 2, 3, 7, 40):
        check(built, values((2, rows, 96), seed=rows), weights, level)


@pytest.mark.parametrize(
    "depth,options",
    [
        (100, {"block_size": 16, "level": 4, "zero_points": "packed", "bias": True}),
        (300, {"block_size": 128, "level": 4, "zero_points": "floats"}),
        (64, {"bits": 8, "zero_points": "packed"}),
        (64, {"bits": 2, "level": 4}),
        (2400, {"zero_points": "floats"}),
    ],
)
def test_layouts(forge, depth, options):
    model, weights = product("n", depth, 33, **options)
    built = forge.model(model, dims={"n": {"max": 17}})
    assert built.manifest.verification.status == "passed"
    for x in (values((5, depth)), values((17, depth))):
        check(built, x, weights, options.get("level"), options.get("block_size", 32), "bias" in options)


def test_the_reference_kernels_round_alike(forge):
    model, weights = product(3, 64, 8, level=4)
    check(forge.model(model, kernels="reference"), values((3, 64)), weights, 4)


@pytest.mark.parametrize("bits", [4, 8])
def test_the_largest_sums_do_not_saturate(forge, bits):
    model, _ = product(1, 64, 32, bits, level=4)
    w, scales = model.graph.initializer
    w.CopyFrom(numpy_helper.from_array(np.full(w.dims, 255, "uint8"), "w"))
    scales.CopyFrom(numpy_helper.from_array(np.ones(scales.dims, "float32"), "scales"))
    got = forge.model(model, verify=False)(np.full((1, 64), -127, "float32"))
    np.testing.assert_array_equal(got, np.full((1, 32), -127 * 64 * (2 ** (bits - 1) - 1)))


def test_nan_and_zeros_stay_in_their_rows(forge):
    model, weights = product(3, 64, 32, level=4)
    x = values((3, 64))
    x[0, 40], x[1] = np.nan, 0
    got = forge.model(model, verify=False)(x)
    assert np.isnan(got[0]).all()
    np.testing.assert_allclose(got[1:], [np.zeros(32), in_int8(x[2], 32) @ weights.T], atol=1e-5)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, np.int8])
def test_a_blocked_dequantizer_keeps_its_weights_small(forge, dtype):
    integers = np.random.default_rng(0).integers(0, 8, (1024, 512)).astype(dtype)
    text = "g (float[3, 1024] x) => (y) { f = DequantizeLinear<axis=0, block_size=64>(w, s, z) y = MatMul(x, f) }"
    model = parse_model(text, w=integers, s=(16, 512), z=integers[:16])
    built = forge.model(model)
    assert (built.folder / "libnet.so").stat().st_size < integers.size * (1.3 if dtype is np.int8 else 0.8)
    np.testing.assert_allclose(built(x := values((3, 1024))), run_onnxruntime(model, x)[0], atol=1e-3)


@pytest.mark.parametrize("dtype,bits", [("uint8", 4), ("uint8", 8), (ml_dtypes.int4, 4), (ml_dtypes.uint4, 4)])
def test_rows_of_a_quantized_table(forge, dtype, bits):
    table = np.random.default_rng(0).integers(0, 256, (50, 48)).astype("uint8").astype(dtype)
    width = 48 * (2 if (dtype, bits) == ("uint8", 4) else 1)
    text = f"g (int64[2, 3] i) => (y) {{ y = com.microsoft.GatherBlockQuantized<bits={bits}, block_size=32>(t, i, s) }}"
    model, rows = microsoft_model(text, t=table, s=(50, -(-width // 32))), np.array([[0, 49, -1], [33, 31, -50]])
    np.testing.assert_array_equal(forge.model(model)(rows), run_onnxruntime(model, rows)[0])


TIED = """g (int64[n] ids) => (y) { x = Gather(table, ids) h = Tanh(x) back = Transpose(table) y = MatMul(h, back) }"""


@pytest.mark.parametrize(
    "dtype,precision,most_bytes", [("float32", None, 4.4), ("bfloat16", None, 2.4), ("float32", "int4", 1)]
)
def test_tied_weights_are_stored_once(forge, dtype, precision, most_bytes):
    table = (values((2001, 128)) / 16).astype(dtype).astype("float32")
    built, ids = (
        forge.model(parse_model(TIED, table=table), dims={"n": {"max": 9}}, precision=precision),
        np.array([2000, -3, 7]),
    )
    assert built.manifest.verification.status == "passed"
    assert (built.folder / "libnet.so").stat().st_size < most_bytes * table.size
    want = np.tanh(table[ids]) @ table.T
    assert np.linalg.norm(built(ids) - want) < (0.12 if precision else 1e-6) * np.linalg.norm(want)
    with pytest.raises(RuntimeError, match="out of range"):
        built(np.array([2001]))


@pytest.mark.parametrize("target", ONE_OF_EACH_WIDTH)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_weights_that_lose_nothing_in_16_bits(forge, target, dtype):
    w = values((2050, 70)).astype(dtype).astype("float32")
    model = parse_model("g (float[n, 2050] x) => (y) { y = MatMul(x, w) }", w=w)
    built = forge.model(model, target=target, dims={"n": {"max": 30}}, verify=False)
    assert "panel_matmul" in built.kernels
    for rows in (1, 4, 29):
        check(built, values((rows, 2050), seed=rows), w.T.astype("float64"), 0)


@pytest.mark.parametrize("to", ["native", "onnx", "openvino"])
def test_int4_lowers_the_matrices(forge, to):
    text = """g (float[1, 4, 5, 5] x) => (y) {
        c = Conv(x, k) f = Flatten(c) a = Gemm<transB=1, alpha=0.5>(f, w, b) r = Relu(a) y = MatMul(r, v) }"""
    model, x = parse_model(text, k=(4, 4, 1, 1), w=(70, 100), b=(70,), v=(70, 10)), values((1, 4, 5, 5))
    built, (want,) = forge.model(model, precision="int4", to=to), run_onnxruntime(model, x)
    assert built.manifest.verification.status == "passed"
    assert [each.precision for each in built.manifest.accuracy.layers] == ["float", "int4", "int4"]
    assert 1e-3 < np.linalg.norm(built(x) - want) / np.linalg.norm(want) < 0.2


def test_weights_of_the_wrong_size_are_refused(forge):
    model, _ = product(1, 64, 32)
    next(each for each in model.graph.node[0].attribute if each.name == "N").i = 31
    with pytest.raises(InputError, match=r'"B" has the shape \[32, 2, 16\], and should have \[31, 2, 16\]'):
        forge.model(model)
