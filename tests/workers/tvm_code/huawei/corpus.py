"""Huawei's 33 sample files, unchanged, against the built-in ops that answer to their names."""

import itertools
from pathlib import Path

import numpy as np
import pytest

from opforge.errors import OpforgeError
from tests.support.building import values
from tests.workers.tvm_code.huawei.files import assert_agrees

SAMPLES = {path.stem: path for path in (Path(__file__).parents[5] / "shared/cases/te_operators").glob("*/*.py")}
FLOATS = ("float16", "float32")
WIDE = (*FLOATS, "int32")
NUMBERS = (*WIDE, "int8", "uint8")

# The files that call Ascend's library, with the op that does each one's job.
EXTERN = {
    **{f"custom_{op}": op for op in ("ceil", "exp", "expm1", "floor", "log", "log1p", "mod", "pow", "round", "sqrt")},
    **{f"custom_{op}": f"caffe.{op.lower()}" for op in ("Exp", "Log", "Power")},
    "custom_truncatemod": "truncatemod",
}
# For each of the elementwise files: its parameters for shapes, and its dtypes.
XY = ("shape_x", "shape_y")
ELEMENTWISE = {
    "custom_abs": (["shape"], WIDE),
    "custom_square": (["shape"], WIDE),
    "custom_rint": (["shape"], FLOATS),
    "custom_equal": (XY, (*NUMBERS, "bool")),
    "custom_greater_equal": (XY, (*NUMBERS, "bool")),
    "custom_logical_and": (XY, ["bool"]),
    "custom_maximum": (["shape1", "shape2"], WIDE),
    "custom_minimum": (["shape1", "shape2"], WIDE),
    "custom_squared_difference": (XY, WIDE),
    "custom_subtract": (XY, WIDE),
}
NO_BUILT_IN = ("custom_greater_equal", "bool")
# For each file that is wrong: the line, what it has, and what it should have.
CORRECTIONS = {
    "SpatialTransformer": (130, "topi.cast(y_zero, dtype)", "topi.cast(y_one, dtype)"),
    "custom_logical_not": (66, "data[i] is True", "data[i] == True"),
    "custom_sign": (
        47,
        "te.lang.cce.round(fp16_res)",
        'te.lang.cce.vcmpsel(data, 0, "gt", 1, te.lang.cce.vcmpsel(data, 0, "lt", -1, data))',
    ),
}
REDUCTIONS = [("SUM", 0, 1), ("SUM", -1, 0.5), ("ASUM", 2, 2.0), ("SUMSQ", 1, 1), ("MEAN", 1, 1), ("MEAN", 2, 0.5)]
OTHERS = [f"custom_{name}" for name in ("Concat", "Reduction", "Tile", "Upsample", "batch_matmul", "l2_loss")]


def build(forge, name, corrected=False, **attrs):
    lines = SAMPLES[name].read_text().split("\n")
    if corrected:
        line, wrong, right = CORRECTIONS[name]
        assert wrong in lines[line - 1]
        lines[line - 1] = lines[line - 1].replace(wrong, right)
    return forge.spec(source="\n".join(lines), language="tvm", attrs=attrs)


def run(built, *arrays):
    """The files drop, add and merge axes before they make their placeholders."""
    return built(*(array.reshape(port.shape) for array, port in zip(arrays, built.manifest.inputs, strict=True)))


def corners(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if dtype in FLOATS:
        limits = np.finfo(dtype)
        sizes = [0, limits.smallest_subnormal, 0.5, 1.5, 2.5, 3.14, 100, limits.max, np.inf]
        return np.array([*sizes, *np.negative(sizes), np.nan], dtype)
    limits = np.iinfo(dtype)
    return np.array([limits.min, limits.max, limits.max - 1, limits.max // 3, 0, 1, -1, 77, -100]).astype(dtype)


def assert_close(got, want, scale=1.0):
    """For sums, whose order is free: floats within a rounding of `scale`, the size of what is added."""
    if got.dtype.kind != "f":
        return assert_agrees(got, want)
    step = np.finfo(got.dtype).eps * (1 if got.dtype == "float16" else 4)
    np.testing.assert_allclose(got, want, rtol=step, atol=4 * np.finfo("float32").eps * scale, strict=True)


def test_every_sample_is_tested():
    assert sorted(SAMPLES) == sorted([*EXTERN, *ELEMENTWISE, *CORRECTIONS, *OTHERS])
    assert (len(SAMPLES), len(EXTERN)) == (33, 14)


@pytest.mark.parametrize(("name", "op"), EXTERN.items())
def test_a_file_that_calls_ascends_library_is_refused_with_our_op(forge, name, op):
    with pytest.raises(OpforgeError, match=rf"call_extern.*(?<![\w.]){op}\b") as refusal:
        build(forge, name, shape=[4], dtype="float32")
    assert refusal.value.status == 422


@pytest.mark.parametrize(("name", "dtype"), [(name, each) for name, row in ELEMENTWISE.items() for each in row[1]])
def test_an_elementwise_file_agrees_on_every_pair_of_corner_values(forge, name, dtype):
    parameters = ELEMENTWISE[name][0]
    numbers = np.concatenate([corners(dtype), values(20, dtype)])
    arrays = [numbers.reshape(1, -1, 1), numbers][: len(parameters)]
    built = build(forge, name, dtype=dtype, **{key: list(a.shape) for key, a in zip(parameters, arrays, strict=True)})
    want = np.greater_equal(*arrays) if (name, dtype) == NO_BUILT_IN else forge.run(name, *arrays)
    np.testing.assert_array_equal(run(built, *arrays).reshape(want.shape), want, strict=True)


@pytest.mark.parametrize(("dtype", "axis"), list(zip(NUMBERS, (0, 1, 2, -1, -2), strict=True)))
def test_concat(forge, dtype, axis):
    shapes = [[size if each == axis % 3 else 3 for each in range(3)] for size in (2, 1, 5)]
    arrays = [values(shape, dtype, seed) for seed, shape in enumerate(shapes)]
    got = build(forge, "custom_Concat", shapes=shapes, dtype=dtype, axis=axis)(*arrays)
    assert_agrees(got, forge.run("custom_Concat", *arrays, attrs={"axis": axis}))


@pytest.mark.parametrize(("dtype", "axis"), list(zip(NUMBERS, (0, 1, 2, -1, -2), strict=True)))
def test_tile(forge, dtype, axis):
    x, attrs = values((2, 3, 5), dtype), {"axis": axis, "tiles": 3}
    got = build(forge, "custom_Tile", shape=[2, 3, 5], dtype=dtype, **attrs)(x)
    assert_agrees(got, forge.run("custom_Tile", x, attrs=attrs))


@pytest.mark.parametrize(("dtype", "layout"), list(zip(NUMBERS, itertools.cycle(["channels_last", "channels_first"]))))
def test_upsample(forge, dtype, layout):
    x, attrs = values((2, 3, 4, 5), dtype), {"scale": 3, "data_format": layout}
    got = build(forge, "custom_Upsample", shape=list(x.shape), dtype=dtype, **attrs)(x)
    assert_agrees(got, forge.run("custom_Upsample", x, attrs=attrs))


def test_upsample_in_ascends_five_dimensions(forge):
    x = values((1, 2, 3, 4, 16))
    got = build(forge, "custom_Upsample", shape=list(x.shape), dtype="float32", scale=2)(x)
    assert_agrees(got, x.repeat(2, 2).repeat(2, 3))


@pytest.mark.parametrize(
    ("dtype", "trans_a", "trans_b"),
    [
        *((each, False, False) for each in NUMBERS),
        ("float16", True, True),
        ("float32", True, False),
        ("int8", False, True),
    ],
)
def test_batch_matmul(forge, dtype, trans_a, trans_b):
    x = values((2, 3, 70, 5) if trans_a else (2, 3, 5, 70), dtype)
    y = values((2, 3, 9, 70) if trans_b else (2, 3, 70, 9), dtype, 1)
    attrs = {"shape_x": list(x.shape), "shape_y": list(y.shape), "trans_a": trans_a, "trans_b": trans_b}
    got = build(forge, "custom_batch_matmul", dtype=dtype, **attrs)(x, y)
    assert_close(got, forge.run("custom_batch_matmul", x, y, attrs={"adj_x": trans_a, "adj_y": trans_b}), 280)


@pytest.mark.parametrize("dtype", FLOATS)
def test_l2_loss(forge, dtype):
    x = values((3, 50, 40), dtype)
    got = run(build(forge, "custom_l2_loss", shape=list(x.shape), dtype=dtype), x)
    assert_close(got, forge.run("custom_l2_loss", x).reshape(1), np.square(x, dtype="float32").sum())


def reduce(forge, x, operation, axis, coeff):
    attrs = {"shape": list(x.shape), "dtype": x.dtype.name, "axis": axis, "op": operation, "coeff": coeff}
    return run(build(forge, "custom_Reduction", **attrs), x).reshape(x.shape[:axis])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("operation", "axis", "coeff"), REDUCTIONS)
def test_reduction(forge, dtype, operation, axis, coeff):
    x = values((3, 1, 4, 8), dtype)
    want = forge.run("custom_Reduction", x, attrs={"operation": operation, "axis": axis, "coeff": coeff})
    assert_close(reduce(forge, x, operation, axis, coeff), want, np.abs(x).sum())


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize(("operation", "axis", "coeff"), REDUCTIONS)
def test_reduction_of_bytes_truncates_and_saturates(forge, dtype, operation, axis, coeff):
    """The built-in op takes only floats."""
    x = values((3, 1, 4, 8), dtype) // np.array([1, 8, 40], dtype).reshape(3, 1, 1, 1)
    rows = x.astype("float64").reshape(*x.shape[:axis], -1)
    terms = {"SUM": rows, "ASUM": np.abs(rows), "SUMSQ": rows**2, "MEAN": rows / rows.shape[-1]}[operation]
    want = (coeff * terms.sum(-1)).clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)
    assert_agrees(reduce(forge, x, operation, axis, coeff), want)


@pytest.mark.parametrize("dtype", FLOATS)
def test_spatial_transformer_is_wrong_until_it_reads_the_lower_row(forge, dtype):
    image = values((2, 6, 8, 3), dtype)
    theta = np.array([[0.5, 0.25, 0.125, -0.25, 0.5, 0], [1.25, 0, 0.0625, 0.125, 1.25, 0.0625]], dtype)
    attrs = {"input_shape": list(image.shape), "out_shape": [5, 9], "dtype": dtype}
    want = forge.run("SpatialTransformer", image.transpose(0, 3, 1, 2), theta, attrs={"output_h": 5, "output_w": 9})
    want = want.transpose(0, 2, 3, 1)
    written, corrected = (build(forge, "SpatialTransformer", each, **attrs) for each in (False, True))
    assert np.abs(run(written, image, theta) - want).max() > 1
    # Its weights add up to 0 and not to 1, so a white image turns black.
    np.testing.assert_allclose(run(written, np.ones_like(image), theta), 0, atol=8 * np.finfo(dtype).eps)
    np.testing.assert_allclose(run(corrected, image, theta), want, atol=32 * np.finfo(dtype).eps, strict=True)


def test_logical_not_is_always_true_until_it_compares_values(forge):
    x = values((3, 5), "bool")
    written, corrected = (
        build(forge, "custom_logical_not", each, shape=[3, 5], dtype="bool") for each in (False, True)
    )
    assert_agrees(written(x), np.ones_like(x))
    assert_agrees(corrected(x), forge.run("custom_logical_not", x))


@pytest.mark.parametrize("dtype", ["float16", "int32"])
def test_sign_agrees_as_int32(forge, dtype):
    x = np.concatenate([corners(dtype), values(20, dtype)])
    corrected = build(forge, "custom_sign", corrected=True, shape=list(x.shape), dtype=dtype)
    assert_agrees(corrected(x), forge.run("custom_sign", x))
    x = x[~np.isnan(x)]
    got = build(forge, "custom_sign", shape=list(x.shape), dtype=dtype)(x)
    assert_agrees(got, forge.run("custom_sign", x).astype("int32"))


def test_sign_of_float32_is_0_for_tiny_and_huge_values_until_it_compares(forge):
    right, wrong = np.float32([0, 1e-9, -1e-9, 0.3, -7, 1e33]), np.float32([9e-10, -1e-20, 2e34, -np.inf])
    x = np.concatenate([right, wrong])
    written, corrected = (build(forge, "custom_sign", each, shape=[10], dtype="float32") for each in (False, True))
    assert_agrees(written(x), np.concatenate([np.sign(right), np.zeros(4)]).astype("int32"))
    assert_agrees(corrected(x), forge.run("custom_sign", x))


def test_the_mean_of_int8_can_be_one_too_low(forge):
    """The file adds x * (1 / n) in float32 and truncates, so a whole mean may land just under itself."""
    x = np.arange(1, 101, dtype="int8").repeat(41).reshape(100, 41)
    assert set(x[:, 0] - reduce(forge, x, "MEAN", 1, 1)) == {0, 1}
