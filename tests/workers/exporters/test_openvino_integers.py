"""OpenVINO has 32 bits for any integer, and float32 for some of their ops. An export is exact, or refused."""

import numpy as np
import onnx.reference
import openvino
import pytest

from opforge import InputError
from tests.support.building import assert_identical, parse_model, run_onnxruntime

INT32_MAX = 2**31 - 1


def model_of(dtype, nodes, shape="6,20", opset=21, **weights):
    """Every tensor whose name starts with y is an output."""
    outputs = [name for name in nodes.replace(",", " ").split() if name[0] == "y"]
    text = f"g ({dtype}[{shape}] a, {dtype}[{shape}] b) => ({', '.join(outputs)}) {{ {nodes} }}"
    return parse_model(text, opset, **weights)


def operands(dtype):
    """Of every size, with the limits among them. `b` has no 0 or -1 to divide by."""
    random, limits = np.random.default_rng(0), np.iinfo(dtype)
    a, b = random.integers(limits.min, limits.max, (2, 6, 20), dtype, endpoint=True)
    b >>= random.integers(0, limits.bits, b.shape, dtype)
    a[0, :6], b[0, :6] = [limits.max] * 3 + [limits.min] * 3, [1, 3, limits.max, 1, 7, limits.min]
    a[1], b[1, :10] = a[1, 0] ^ np.arange(20, dtype=dtype), a[1, 0]
    return a, np.where((b == 0) | (b == -1), 5, b).astype(dtype)


def assert_exact(built, model, *inputs):
    with np.errstate(all="ignore"):
        wanted = onnx.reference.ReferenceEvaluator(model).run(None, dict(zip("ab", inputs, strict=False)))
    for port, got, want in zip(model.graph.output, built(*inputs), wanted, strict=True):
        np.testing.assert_array_equal(got, want, port.name, strict=True)


@pytest.mark.parametrize("shape", ["6,20", "N,M"])
def test_int32_keeps_the_digits_that_float32_lacks(forge, shape):
    nodes = """y0 = Mod(a, b) y1 = Mod<fmod=1>(a, b) y2 = Mod(a, k) y3 = Relu(a)
        y4 = ReduceSum(a, last) y5 = ReduceSum(a) y6 = ReduceMax<keepdims=0>(a, last)
        y7 = ReduceMin(a, last) y8 = ReduceL1(b, last) y9 = Pad(a, pads, large)
        t = Transpose(b) ya = MatMul(a, t) m = ReduceMax(a, last) yb = Add(m, b) s = Cast<to=5>(a) yc = Cast<to=6>(s)"""
    model = model_of("int32", nodes, shape, k=np.int32(1000), last=[-1], pads=[0, 1, 1, 0], large=np.int32(2**24 + 1))
    assert_exact(forge.model(model, to="openvino"), model, *operands("int32"))


def test_int32_quotients_and_short_products_are_exact(forge):
    nodes = """y0 = Div(a, b) y1 = Div(a, k) s = Slice(a, first, three, last) y2 = ReduceProd(s, last)
        y3 = ReduceMean(b, last)"""
    model = model_of("int32", nodes, k=np.int32(-7), first=[0], three=[3], last=[1])
    a, b = operands("int32")
    b = np.where(b // 20, b // 20, 3)
    got, wide = forge.model(model, to="openvino", verify=False)(a, b), a.astype("int64")
    assert_identical(got[0], ((wide - np.fmod(wide, b)) // b).astype("int32"))
    assert_identical(got[1], ((wide - np.fmod(wide, 7)) // -7).astype("int32"))
    assert_identical(got[2], a[:, :3].prod(1, "int32", keepdims=True))
    assert_identical(got[3], b.mean(1, keepdims=True).astype("int32"))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16"])
def test_narrow_integers_wrap_around(forge, dtype):
    nodes = (
        "y0 = Add(a, b) y1 = Sub(a, b) y2 = Mul(a, b) s = Add(a, a) y3 = Max(s, b) y4 = Cast<to=1>(s) y5 = Mod(a, b)"
    )
    model = model_of(dtype, nodes)
    assert_exact(forge.model(model, to="openvino"), model, *operands(dtype))


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32"])
def test_shifts_by_any_count(forge, dtype):
    model = model_of(dtype, 'y0 = BitShift<direction="LEFT">(a, b) y1 = BitShift<direction="RIGHT">(a, b)', opset=28)
    counts = (np.arange(120).reshape(6, 20) % 40 - 3).astype(dtype)
    assert_exact(forge.model(model, to="openvino"), model, operands(dtype)[0], counts)


def test_large_integers_are_not_fused_into_float32(forge):
    nodes = """n = Cast<to=3>(a) w = Cast<to=6>(n) p = MatMul(w, small) y0 = Mul(p, large)
        m = ReduceMin(w) y1 = Add(m, large)
        r = Mod(w, k) y2 = Min(r, b) d = Abs(b) y3 = Clip(d, k, large) e = Min(b, large) y4 = Relu(e)"""
    model = model_of("int32", nodes, small=np.ones((20, 3), "int32"), large=np.int32(2**25 + 3), k=np.int32(7))
    assert_exact(forge.model(model, to="openvino", verify=False), model, *operands("int32"))


def test_a_whole_power_keeps_every_digit(forge):
    built = forge.model(parse_model("g (int32[7] x, int32[7] n) => (y) { y = Pow(x, n) }"), to="openvino", verify=False)
    got = built(np.int32([9, -3, 0, 0, -1, 2, -1]), np.int32([9, 19, 0, 64, 1001, -1, -3]))
    assert got.tolist() == [9**9, (-3) ** 19, 1, 0, -1, 0, -1]


def test_a_quotient_of_sums_is_truncated(forge):
    text = "g (int8[3,2] x) => (y) { w = Cast<to=6>(x) total = ReduceSum<keepdims = 0>(w, axes) y = Div(total, four) }"
    built = forge.model(parse_model(text, axes=[1], four=np.int32(4)), to="openvino")
    assert built(np.int8([[7, 8], [-7, 0], [4, 4]])).tolist() == [3, -1, 2]


def test_arithmetic_on_a_large_size_is_exact(forge):
    text = "g (bool[N] x) => (y, z) { n = Size(x) y = Mod(n, k) z = Div(n, k) }"
    built = forge.model(parse_model(text, k=2), to="openvino")
    assert built(np.zeros(2**24 + 3, bool)) == [1, 2**23 + 1]


@pytest.mark.parametrize(
    ("dtype", "nodes", "problem"),
    [
        ("int64", "[it] y = Pow(a, b)", "its result can need more"),
        ("int64", "[it] y = Mul(a, b)", "its result can need more"),
        ("int64", "[it] y = Mod(a, b)", "its operand can need more"),
        ("int64", "[it] y = ReduceProd(a)", "its result can need more"),
        ("int64", "[it] y = Add(a, huge)", "its constant 1099511627776 needs more"),
        ("int64", "[it] y = Equal(a, huge)", "its constant 1099511627776 needs more"),
        ("int64", "[it] i = Mod(a, seven) y = Gather(table, i)", "its operand can need more"),
        ("int64", "y0 = Gather(table, a) h = Mul(a, prime) [it] y1 = Mod(h, seven)", "its operand can need more"),
        ("int32", "w = Cast<to=7>(a) [it] p = Mul(w, w) y = Cast<to=1>(p)", "its result can need more"),
        ("int32", "e = Cast<to=1>(b) [it] y = Pow(a, e)", "computes Pow of integers in float32"),
        ("uint64", "[it] y = BitwiseXor(a, b)", "its operand can need more"),
        ("uint32", "[it] y = Max(a, b)", "its operand can need more"),
        ("int32", '[it] y = Einsum<equation="ij,ij->i">(a, b)', "computes Einsum of integers in float32"),
    ],
)
def test_what_needs_more_bits_is_refused(forge, dtype, nodes, problem):
    model = model_of(dtype, nodes, huge=2**40, seven=7, prime=1_000_003, table=(5000,))
    with pytest.raises(InputError, match=problem) as refusal:
        forge.model(model, to="openvino")
    assert refusal.value.details["nodes"][0]["name"] == "it"


def test_the_options_that_a_refusal_names_get_around_it(forge):
    a, b = np.arange(-60, 60).reshape(6, 20), np.arange(120).reshape(6, 20) % 4 + 1
    built = forge.model(model_of("int64", "y = Pow(a, b)"), to="openvino", output_dtype="int32")
    assert_identical(built(a, b), (a**b).astype("int32"))
    narrow = [{"name": name, "dtype": "int32"} for name in "ab"]
    built = forge.model(model_of("int64", "y = Mod(a, b)"), to="openvino", inputs=narrow)
    a = a * 2**25 + 1
    assert_identical(built(a.astype("int32"), b.astype("int32")), a % b)


@pytest.mark.parametrize(
    ("dtype", "nodes", "fitting", "too_large"),
    [
        ("int64", "y = Equal(a, b)", INT32_MAX, 2**32 + 1),
        ("int64", "t = Transpose(a) y = Cast<to=1>(t)", -(2**31), 2**31),
        ("int64", "y = Add(a, b)", INT32_MAX - 1, INT32_MAX),
        ("int64", "y = ReduceSum(a)", 2**24 + 1, 2**26),
        ("uint64", "y = Sub(a, b)", 1, 0),
        ("float", "y = Cast<to=7>(a)", 2e9, 3e9),
    ],
)
def test_a_run_fails_on_values_that_do_not_fit(forge, dtype, nodes, fitting, too_large):
    model, dtype = model_of(dtype, nodes), dtype.replace("float", "float32")
    built, ones = forge.model(model, to="openvino", verify=False), np.ones((6, 20), dtype)
    assert_identical(built(ones * fitting, ones), run_onnxruntime(model, ones * fitting, ones)[0])
    if openvino.Core().get_property("CPU", "RANGE_FOR_STREAMS")[1] > 1:  # On one thread it loses a run's errors.
        with pytest.raises(RuntimeError, match="does not fit the 32 bits"):
            built(ones * too_large, ones)


def test_a_float_that_is_clipped_as_an_integer_may_be_of_any_size(forge):
    model = parse_model("g (float[3] x) => (y) { i = Cast<to=7>(x) y = Clip(i, low, high) }", low=0, high=9)
    assert forge.model(model, to="openvino")(np.float32([-1e12, 4.5, 1e12])).tolist() == [0, 4, 9]


def test_ids_masks_positions_and_sizes_convert(forge):
    text = """g (int64[B,T] ids, int64[B,T] mask, int64[1] past) => (y, next, count) {
        e = Gather(table, ids) both = Mul(mask, mask) seen = CumSum(both, one) at = Add(seen, past)
        p = Gather(table, at) s = Shape(e) all = ReduceProd(s) flat = Add(e, p) row = Reshape(flat, all)
        y = Slice(row, first, end) t = Shape<start=1>(ids) next = Add(past, t) count = Mod(all, seven) }"""
    model = parse_model(text, table=(300, 4), one=1, seven=7, first=[1], end=[2**63 - 1])
    built = forge.model(model, to="openvino")
    inputs = np.int64([[5, 299, 0]]), np.int64([[1, 1, 0]]), np.int64([17])
    assert built.manifest.verification.status == "passed"
    for got, want in zip(built(*inputs), run_onnxruntime(model, *inputs), strict=True):
        assert_identical(got, want)
