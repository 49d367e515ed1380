"""The ops on whole tensors, against NumPy or against plain loops written from their frameworks' documentation."""

import itertools
import math

import numpy as np
import pytest

from tests.support.building import FLOATS, ONE_OF_EACH_WIDTH, assert_identical, values
from tests.support.references import code_one_box

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
TOLERANCES = {"float16": 4e-3, "float32": 1e-5, "float64": 1e-12}
both_kernels = pytest.mark.parametrize("kernels", ["tuned", "reference"])


def assert_close(got, want, dtype):
    assert (got.dtype, got.shape) == (dtype, np.shape(want))
    np.testing.assert_allclose(got, want, TOLERANCES[dtype], TOLERANCES[dtype])


def exclusive_products(x, axis):
    x = np.moveaxis(x, axis, 0)
    return np.moveaxis(np.array([np.prod(x[:n], 0) for n in range(len(x))]).reshape(x.shape), 0, axis)


# op, input shapes, attrs, the result from float64 inputs
ROWS = [
    ("cumprod", [(5, 70)], {}, lambda x: np.cumprod(x, 0)),
    ("cumprod", [(2, 3, 4999)], {"axis": 1}, lambda x: np.cumprod(x, 1)),
    ("cumprod", [(9, 333)], {"exclusive": True, "reverse": True}, lambda x: exclusive_products(x[::-1], 0)[::-1]),
    ("cumprod", [(6, 7)], {"axis": -1, "exclusive": True}, lambda x: exclusive_products(x, 1)),
    ("cumprod", [(2, 5, 3)], {"axis": 1, "reverse": True}, lambda x: np.cumprod(x[:, ::-1], 1)[:, ::-1]),
    ("cumprod", [(6,)], {"exclusive": True, "reverse": True}, lambda x: exclusive_products(x[::-1], 0)[::-1]),
    ("cumprod", [(1, 3)], {"exclusive": True}, np.ones_like),
    ("cumprod", [(0, 3)], {}, lambda x: x),
    ("l2_loss", [(3, 5, 67)], {}, lambda x: (x * x).sum() / 2),
    ("l2_loss", [()], {}, lambda x: x * x / 2),
    ("l2_loss", [(0, 2)], {}, lambda x: 0),
    ("tile", [(3, 5)], {"multiples": [2, 7]}, lambda x: np.tile(x, (2, 7))),
    ("tile", [(2, 1, 33)], {"multiples": [1, 3, 2]}, lambda x: np.tile(x, (1, 3, 2))),
    ("tile", [(3, 5)], {"multiples": [0, 2]}, lambda x: np.tile(x, (0, 2))),
    ("tile", [()], {"multiples": []}, lambda x: x),
    ("caffe.concat", [(2, 3, 19), (2, 0, 19), (2, 1, 19)], {}, lambda *x: np.concatenate(x, 1)),
    ("caffe.concat", [(37, 1), (37, 2), (37, 18)], {"axis": -1}, lambda *x: np.concatenate(x, 1)),
    ("caffe.concat", [(4,)], {"axis": 0}, lambda x: x),
    ("caffe.exp", [(70,)], {}, np.exp),
    ("caffe.exp", [(70,)], {"base": 3, "scale": 0.5, "shift": -1}, lambda x: 3 ** (x / 2 - 1)),
    ("caffe.log", [(70,)], {"shift": 5}, lambda x: np.log(x + 5)),
    ("caffe.log", [(70,)], {"base": 10, "scale": -2, "shift": 3}, lambda x: np.log10(3 - 2 * x)),
    ("caffe.power", [(70,)], {}, lambda x: x),
    ("caffe.power", [(70,)], {"power": 3, "scale": 2, "shift": -1}, lambda x: (2 * x - 1) ** 3),
    ("caffe.power", [(70,)], {"power": -1.3, "shift": 5}, lambda x: (x + 5) ** -1.3),
    ("caffe.power", [(70,)], {"power": 2, "scale": 0, "shift": 3}, lambda x: x * 0 + 9),
    ("caffe.reduction", [(2, 3, 41)], {}, np.sum),
    (
        "caffe.reduction",
        [(2, 3, 41)],
        {"operation": "ASUM", "axis": 1, "coeff": -0.5},
        lambda x: -abs(x).sum((1, 2)) / 2,
    ),
    ("caffe.reduction", [(50, 3)], {"operation": "SUMSQ", "axis": -1}, lambda x: (x * x).sum(1)),
    ("caffe.reduction", [(2, 3, 41)], {"operation": "MEAN", "axis": 2, "coeff": 3}, lambda x: 3 * x.mean(2)),
    ("caffe.reduction", [(2, 0)], {"operation": "MEAN", "axis": 1}, lambda x: np.full(2, np.nan)),
    ("caffe.tile", [(2, 3, 5)], {"tiles": 3}, lambda x: np.concatenate([x] * 3, 1)),
    ("caffe.upsample", [(2, 3, 5, 19)], {"scale": 3}, lambda x: np.kron(x, np.ones((3, 3)))),
    (
        "caffe.upsample",
        [(1, 4, 5, 3)],
        {"scale": 2, "data_format": "channels_last"},
        lambda x: np.kron(x, np.ones((2, 2, 1))),
    ),
    ("batch_matmul", [(2, 1, 9, 5), (3, 5, 19)], {}, np.matmul),
    ("batch_matmul", [(2, 5, 9), (2, 19, 5)], {"adj_x": True, "adj_y": True}, lambda x, y: x.mT @ y.mT),
    ("batch_matmul", [(3, 0), (0, 4)], {}, np.matmul),
    ("batch_matmul", [(0, 3, 2), (2, 4)], {}, np.matmul),
]


@pytest.mark.parametrize(("dtype", "kernels"), [*((dtype, "tuned") for dtype in FLOATS), ("float32", "reference")])
@pytest.mark.parametrize(("op", "shapes", "attrs", "oracle"), ROWS, ids=[f"{row[0]} {row[1]} {row[2]}" for row in ROWS])
def test_op(forge, op, shapes, attrs, oracle, dtype, kernels):
    inputs = [values(shape, dtype, seed) for seed, shape in enumerate(shapes)]
    assert_close(
        forge.run(op, *inputs, attrs=attrs, kernels=kernels), oracle(*(x.astype("float64") for x in inputs)), dtype
    )


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32", "int64"])
def test_integers_keep_their_dtype_and_wrap(forge, dtype):
    x, y = values((21, 40), dtype), values((40, 70), dtype, 1)
    assert_identical(forge.run("cumprod", x | 1), np.cumprod(x | 1, 0, dtype))
    assert_identical(forge.run("batch_matmul", x, y), x @ y)
    assert_identical(forge.run("tile", x, attrs={"multiples": [2, 2]}), np.tile(x, (2, 2)))


def test_concat_takes_many_inputs_and_bools(forge):
    parts = [values((2, 1 + n % 3), "bool", n) for n in range(150)]
    assert_identical(forge.run("caffe.concat", *parts), np.concatenate(parts, 1))


@both_kernels
def test_a_long_sum_stays_accurate(forge, kernels):
    x = np.full(5_000_011, 0.1, "float32")
    x[0] = 1e6
    np.testing.assert_allclose(forge.run("caffe.reduction", x, kernels=kernels), math.fsum(x.tolist()), 3e-7)


@both_kernels
def test_float16_sums_are_not_taken_in_float16(forge, kernels):
    ones = np.ones((2, 70_000), "float16")
    assert forge.run("caffe.reduction", ones, attrs={"operation": "MEAN"}, kernels=kernels) == 1
    assert forge.run("batch_matmul", ones[:, :5000], ones[:, :5000].T, kernels=kernels).tolist() == [[5000] * 2] * 2


def test_a_sum_does_not_depend_on_the_threads(forge):
    x = values(3_000_001)
    built = forge.op("l2_loss", x)
    assert len({built(x, threads=threads).item() for threads in (1, 2, 5)}) == 1


def test_sums_and_products_pass_on_nan_and_infinity(forge):
    x = np.ones((4, 100), "float32")
    x[0, 99], x[1, 3], x[2, :2] = np.nan, np.inf, (np.inf, -np.inf)
    want = np.array([np.nan, np.inf, np.nan, 100], "float32")
    assert_identical(forge.run("caffe.reduction", x, attrs={"axis": 1}), want)
    for columns in (1, 40):
        assert_identical(
            forge.run("batch_matmul", x, np.ones((100, columns), "float32")), want[:, None].repeat(columns, 1)
        )


def test_a_zero_scale_does_not_hide_infinity(forge):
    x = np.array([np.inf, 1], "float32")
    assert_identical(forge.run("caffe.exp", x, attrs={"scale": 0}), np.array([np.nan, 1], "float32"))


@pytest.mark.parametrize("target", ONE_OF_EACH_WIDTH)
@pytest.mark.parametrize(
    ("rows", "depth", "columns", "attrs", "kernel"),
    [
        (127, 131, 137, {}, "packed_matmul"),
        (50, 2100, 70, {}, "packed_matmul"),
        (67, 1100, 99, {"adj_y": True}, "packed_matmul"),
        (33, 47, 21, {"adj_x": True}, "packed_matmul"),
        (1300, 3, 3, {}, "packed_matmul"),
        (1, 1, 1, {}, "packed_matmul"),
        (301, 203, 2, {}, "dot_matmul"),
        (9, 9001, 1, {}, "dot_matmul"),
        (3, 130, 77, {"adj_y": True}, "dot_matmul"),
        (3, 203, 5001, {}, "gemv_matmul"),
    ],
    ids=str,
)
def test_each_matmul_kernel_on_odd_sizes(forge, rows, depth, columns, attrs, kernel, target):
    x, y = values((2, rows, depth)), values((2, depth, columns), seed=1)
    inputs = [x.mT if attrs.get("adj_x") else x, y.mT if attrs.get("adj_y") else y]
    built = forge.op("batch_matmul", *inputs, attrs=attrs, target=target)
    assert built.kernels == [kernel]
    np.testing.assert_allclose(built(*inputs, threads=3), x.astype("float64") @ y, atol=2e-5 * depth)


@pytest.mark.parametrize("adj_x", [False, True])
def test_a_float16_matmul_widens_its_rows_once_and_rounds_once(forge, adj_x):
    random = np.random.default_rng(0)
    x, y = (random.integers(-30, 30, shape).astype("float16") for shape in ((2, 13, 70), (70, 45)))
    inputs = [x.mT if adj_x else x, y]
    built = forge.op("batch_matmul", *inputs, attrs={"adj_x": adj_x})
    assert set(built.kernels) == {"widened_matmul"}
    assert_identical(built(*inputs), (x.astype("float64") @ y).astype("float16"))


def test_matmul_with_a_constant_operand(forge):
    x, y = values((2, 13, 30)), values((2, 30, 71), seed=1)
    built = forge.spec(op="batch_matmul", inputs=[{"shape": list(x.shape)}, {"value": y.tolist()}])
    np.testing.assert_allclose(built(x), x.astype("float64") @ y, atol=1e-4)


def transform_by_loops(x, theta, out_h, out_w):
    batch, channels, height, width = x.shape
    result = np.zeros((batch, channels, out_h, out_w))
    for n, (i, v), (j, u) in itertools.product(
        range(batch), *(enumerate(np.linspace(-1, 1, size)) for size in (out_h, out_w))
    ):
        column, row = (theta[n].reshape(2, 3) @ [u, v, 1] + 1) * [width, height] / 2
        if 0 <= column < width - 1 and 0 <= row < height - 1:
            tents = (np.maximum(1 - abs(np.arange(size) - at), 0) for size, at in ((height, row), (width, column)))
            result[n, :, i, j] = np.einsum("chw,h,w->c", x[n], *tents)
    return result


@both_kernels
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("shape", "out"), [((2, 3, 8, 10), (6, 21)), ((2, 1, 5, 4), (0, 0)), ((2, 2, 1, 4), (1, 3))])
def test_spatial_transformer(forge, shape, out, dtype, kernels):
    x, theta = values(shape, dtype), np.array([[1, 0, 0, 0, 1, 0], [0.8, 0.3, 0.1, -0.4, 1.1, -0.2]], dtype)
    got = forge.run("SpatialTransformer", x, theta, attrs={"output_h": out[0], "output_w": out[1]}, kernels=kernels)
    assert_close(
        got,
        transform_by_loops(x.astype("float64"), theta.astype("float64"), out[0] or shape[2], out[1] or shape[3]),
        dtype,
    )


@pytest.mark.parametrize(
    ("encodes", "axis", "normalized", "variance", "dtype"),
    [
        *itertools.product([True, False], [0, 1], [True, False], ["tensor", "attr", "none"], ["float32"]),
        *itertools.product([True, False], [0], [False], ["tensor"], ["float16", "float64"]),
    ],
)
def test_box_coder(forge, encodes, axis, normalized, variance, dtype):
    rows, columns = 19, 21
    by_row = axis == 1 and not encodes
    corners = [0, 0, 9, 9]
    priors = (values((rows if by_row else columns, 4)) + corners).astype(dtype)
    targets = (values((rows, 4), seed=1) + corners if encodes else values((rows, columns, 4), seed=1) / 4).astype(dtype)
    listed = [0.1, 0.2, 0.3, 0.4]
    scales = {"tensor": (values(priors.shape, seed=2) / 10 + 0.5).astype(dtype), "attr": listed, "none": 1}[variance]
    attrs = {"code_type": f"{'en' if encodes else 'de'}code_center_size", "box_normalized": normalized, "axis": axis}
    attrs |= {"variance": listed} if variance == "attr" else {}
    got = forge.run("paddle.box_coder", priors, targets, *([scales] if variance == "tensor" else []), attrs=attrs)

    priors, targets, scales = (
        np.array(each, "float64") for each in (priors, targets, np.broadcast_to(scales, priors.shape))
    )
    want = np.empty((rows, columns, 4))
    for i, j in np.ndindex(rows, columns):
        at = i if by_row else j
        want[i, j] = code_one_box(
            priors[at], targets[i] if encodes else targets[i, j], scales[at], encodes, not normalized
        )
    assert_close(got, want, dtype)


def test_a_deep_product_that_is_one_vector_wide_takes_dot_products(forge):
    x, y = values((40, 1024)), values((1024, 8), seed=1)
    assert forge.op("batch_matmul", x, y, target="x86-64-v3").kernels == ["dot_matmul"]
