"""The elementwise ops against NumPy, on every pair of awkward values."""

import math

import numpy as np
import pytest

from opforge.plugin import INTEGERS
from tests.support.building import FLOATS, NUMBERS, ONE_OF_EACH_WIDTH, assert_identical, parse_model, ulps, values
from tests.support.references import awkward, squared_difference

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


EXACT = {
    "abs": (np.abs, NUMBERS),
    "ceil": (np.ceil, FLOATS),
    "floor": (np.floor, FLOATS),
    "negative": (np.negative, NUMBERS),
    "rint": (np.rint, FLOATS),
    "round": (np.round, (*FLOATS, "int32")),
    "sign": (np.sign, NUMBERS),
    "sqrt": (np.sqrt, FLOATS),
    "square": (np.square, NUMBERS),
    "logical_not": (np.logical_not, ("bool",)),
    "equal": (np.equal, (*NUMBERS, "bool")),
    "greater_equal": (np.greater_equal, NUMBERS),
    "logical_and": (np.logical_and, ("bool",)),
    "maximum": (np.maximum, NUMBERS),
    "minimum": (np.minimum, NUMBERS),
    "mod": (np.mod, NUMBERS),
    "truncatemod": (np.fmod, NUMBERS),
    "subtract": (np.subtract, NUMBERS),
    "squared_difference": (squared_difference, NUMBERS),
}
UNARY = list(EXACT)[:10]
APPROXIMATE = {"exp": np.exp, "expm1": np.expm1, "log": np.log, "log1p": np.log1p, "pow": np.power}
BUILDS = [{"target": target} for target in ONE_OF_EACH_WIDTH] + [{"kernels": "reference"}]
NARROWEST, WIDEST = BUILDS[0], BUILDS[-2]


def operands(op, dtype):
    x = awkward(dtype)
    return [x] if op in UNARY or op in list(APPROXIMATE)[:4] else [x[:, None], x]


def builds_for(dtype):
    return BUILDS if dtype == "float32" else [NARROWEST, WIDEST] if dtype in FLOATS else [WIDEST]


@pytest.mark.parametrize(
    ("op", "dtype", "build"),
    [(op, dtype, build) for op, (_, dtypes) in EXACT.items() for dtype in dtypes for build in builds_for(dtype)],
    ids=str,
)
def test_exact_ops_give_numpys_very_values(forge, op, dtype, build):
    inputs = operands(op, dtype)
    got, want = forge.run(op, *inputs, **build), EXACT[op][0](*inputs)
    if op in ("maximum", "minimum"):
        # Which of two zeros NumPy picks depends on how it was built.
        got, want = got + 0, want + 0
    assert_identical(got, want)


@pytest.mark.parametrize("op", APPROXIMATE)
@pytest.mark.parametrize(
    ("dtype", "build"), [(dtype, build) for dtype in FLOATS for build in builds_for(dtype)], ids=str
)
def test_approximate_ops_keep_special_values_and_signs(forge, op, dtype, build):
    inputs = operands(op, dtype)
    got = forge.run(op, *inputs, **build)
    exact = APPROXIMATE[op](*(array.astype("float64") for array in np.broadcast_arrays(*inputs)))
    assert got.dtype == dtype
    assert ulps(got, exact).max() <= (1 if dtype == "float16" else 4)
    assert_identical(
        np.copysign(np.isnan(got), got)[~np.isnan(exact)],
        np.copysign(np.isnan(exact), exact)[~np.isnan(exact)].astype(dtype),
    )


@pytest.mark.parametrize("target", ONE_OF_EACH_WIDTH)
@pytest.mark.parametrize("op", list(APPROXIMATE)[:4])
def test_vector_maths_is_within_4_ulp_across_float32(forge, op, target):
    x = np.arange(0, 2**32, 1021, dtype="uint64").astype("uint32").view("float32")
    assert ulps(forge.run(op, x, target=target, verify=False), APPROXIMATE[op](x.astype("float64"))).max() <= 4


@pytest.mark.parametrize("target", ONE_OF_EACH_WIDTH)
def test_sine_and_cosine_are_within_2_ulp_also_near_their_zeros(forge, target):
    anywhere = np.arange(0, 2**32, 10007, dtype="uint64").astype("uint32").view("float32")
    x = np.concatenate([[-0.0, 0, np.inf], anywhere, np.arange(700_000) * (np.pi / 2)], dtype="float32")
    model = parse_model(f"g (float[{x.size}] x) => (s, c) {{ s = Sin(x) c = Cos(x) }}")
    sine, cosine = forge.model(model, target=target, verify=False)(x)
    assert max(ulps(sine, np.sin(x, dtype="float64")).max(), ulps(cosine, np.cos(x, dtype="float64")).max()) <= 2
    assert_identical(np.stack([sine[:3], cosine[:3]]), np.array([[-0.0, 0, np.nan], [1, 1, np.nan]], "float32"))


@pytest.mark.parametrize("target", ONE_OF_EACH_WIDTH)
def test_erf_is_within_3_ulp_and_reaches_one(forge, target):
    anywhere = np.arange(0, 2**32, 10007, dtype="uint64").astype("uint32").view("float32")
    x = np.concatenate([[-0.0, 4, -np.inf, np.nan], anywhere, np.linspace(-5, 5, 500_000)], dtype="float32")
    got = forge.op("onnx.Erf", x, target=target, verify=False)(x)
    assert ulps(got, np.vectorize(math.erf)(x.astype("float64"))).max() <= 3
    assert_identical(got[:4], np.array([-0.0, 1, -1, np.nan], "float32"))


@pytest.mark.parametrize("target", ONE_OF_EACH_WIDTH)
def test_pow_is_within_4_ulp_where_results_are_huge_or_tiny(forge, target):
    random = np.random.default_rng(0)
    anywhere = random.integers(1, 0x7F800000, 500_000, dtype="uint32").view("float32")
    x = np.concatenate([anywhere, random.uniform(0.9, 1.1, 1_500_000).astype("float32")])
    y = (random.uniform(-152, 130, x.size) / np.log2(x.astype("float64"))).astype("float32")
    assert (
        ulps(forge.run("pow", x, y, target=target, verify=False), x.astype("float64") ** y.astype("float64")).max() <= 4
    )


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, -1, 0.5, -0.5, 1.5, -3])
def test_pow_with_a_constant_exponent(forge, exponent):
    x = awkward("float32")
    built = forge.spec(op="pow", inputs=[{"shape": [x.size]}, {"value": exponent}])
    exact = np.power(x.astype("float64"), np.full(x.size, float(exponent)))
    assert [port.name for port in built.manifest.inputs] == ["x"]
    assert ulps(built(x), exact).max() <= 4
    assert_identical(np.signbit(built(x))[~np.isnan(exact)], np.signbit(exact)[~np.isnan(exact)])


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_pow_wraps_and_truncates(forge, dtype):
    x, y = operands("pow", dtype)
    modulus = 2 ** (8 * x.itemsize)

    def exact(base, exponent):
        return pow(base, abs(exponent), modulus) if exponent >= 0 or abs(base) == 1 else 0

    want = np.array([[exact(int(base), int(exponent)) for exponent in y] for base in x[:, 0]], "uint64").astype(dtype)
    assert_identical(forge.run("pow", x, y), want)


@pytest.mark.parametrize(("op", "want"), [("mod", [0, 0, 2, -2, 0]), ("truncatemod", [0, 0, -1, 1, 0])])
def test_integer_remainders_never_trap(forge, op, want):
    x, y = np.array([[-(2**31), 5, -7, 7, -(2**31)], [-1, 0, 3, -3, 0]], "int32")
    for kernels in ("tuned", "reference"):
        assert forge.run(op, x, y, kernels=kernels).tolist() == want


@pytest.mark.parametrize("target", ONE_OF_EACH_WIDTH)
def test_float_remainders_are_exact_for_any_quotient(forge, target):
    random = np.random.default_rng(0)
    y = random.lognormal(0, 20, 200_000).astype("float32")
    x = (y * np.round(np.sort(2 ** random.uniform(0, 30, y.size)))).astype("float32") * random.choice(
        np.float32([-1, 1]), y.size
    )
    assert_identical(forge.run("mod", x, y, target=target), np.mod(x, y))


@pytest.mark.parametrize("target", ONE_OF_EACH_WIDTH)
def test_every_float16_survives_and_rounds_to_even(forge, target):
    x = np.arange(2**16, dtype="uint16").view("float16")
    y = np.random.default_rng(0).permutation(x)
    assert_identical(forge.run("subtract", x, y, target=target), x - y)
    assert_identical(forge.run("square", x, target=target), x * x)


@pytest.mark.parametrize(
    "shapes",
    [
        ((), ()),
        ((), (5,)),
        ((0,), (1,)),
        ((3, 0, 2), (1, 2)),
        ((1, 1), (1,)),
        ((1001, 3), (3,)),
        ((1001, 2), (1001, 1)),
        ((7, 1, 17), (1, 13, 1)),
        ((2, 3, 1, 5, 1, 2), (3, 4, 1, 3, 2)),
        ((40, 2500), (40, 1)),
        ((300_001,), (300_001,)),
    ],
    ids=str,
)
def test_broadcasting(forge, shapes):
    x, y = values(shapes[0]), values(shapes[1], seed=1)
    assert_identical(forge.run("subtract", x, y), np.asarray(x - y))


def test_constants_may_be_the_only_inputs_and_may_be_non_finite(forge):
    built = forge.spec(op="maximum", inputs=[{"value": [[1, "nan"], ["-inf", -0.0]]}, {"value": [-1, -2]}])
    assert built.manifest.inputs == []
    assert_identical(built(), np.array([[1, np.nan], [-1, -0.0]], "float32"))


def test_large_integer_constants_keep_every_digit(forge):
    built = forge.spec(
        op="subtract", inputs=[{"shape": [2], "dtype": "uint64"}, {"value": 2**64 - 3, "dtype": "uint64"}]
    )
    assert built(np.array([2**64 - 1, 0], "uint64")).tolist() == [2, 3]
