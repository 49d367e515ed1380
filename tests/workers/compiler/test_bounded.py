"""Sizes that the data decides, and the ops that are procedures, against ONNX Runtime."""

import ctypes
import re

import numpy as np
import onnx
import pytest

from opforge.loader import Bundle
from tests.support.building import ONE_OF_EACH_WIDTH, assert_identical, parse_model, run_onnxruntime, values

CONSTANTS = {f"c{n}": [n] for n in range(10)} | {f"s{n}": n for n in range(10)}
CONSTANTS |= {"last": [-1], "far": [2**63 - 1], "near": [-(2**63)], "zero": np.float32(0), "half": np.float32([0.5])}


def model_of(inputs, nodes, opset=21, **weights):
    """The tensors named `t` and a number are its outputs."""
    used = {name: value for name, value in CONSTANTS.items() if re.search(rf"\b{name}\b", nodes)}
    model = parse_model(f"g ({inputs}) => () {{ {nodes} }}", opset, **used | weights)
    results = (name for node in model.graph.node for name in node.output if re.fullmatch(r"t\d+", name))
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, results))
    return model


def assert_agrees(built, model, *inputs):
    with Bundle(built.folder, 2) as bundle:
        results = bundle(*inputs)
    for port, got, want in zip(model.graph.output, results, run_onnxruntime(model, *inputs), strict=True):
        np.testing.assert_allclose(got, want, 1e-5, 1e-5, err_msg=port.name, strict=True)


# `a` is [n, 4] and `b` is [m, 4], the rows of `x` that two masks keep. `i` is [n], the positions of a's rows.
ROWS_OF_X = """a = Compress<axis=0>(x, p) b = Compress<axis=0>(x, q) nz = NonZero(p) i = Squeeze(nz, c0)
    shape = Shape(a) n = Slice(shape, c0, c1) m = Shape<end=1>(b) count = Squeeze(n) """
EMPTY_TOO, NEVER_EMPTY = (0, 1, 3, 7), (1, 3, 7)
# Nodes; the values of n to try; the weights.
CARRIED = {
    "elementwise": (
        """t0 = Sigmoid(a) t1 = Add(a, w) g = Gather(x, i) t2 = Mul(a, g) k = Greater(a, zero) t3 = Where(k, a, g)
        t4 = Cast<to=6>(t2) t5 = Clip(a, zero) u = Unsqueeze(b, c1) t6 = Sub(u, a) t7 = Size(t6) t8 = Shape(t6)""",
        EMPTY_TOO,
        {"w": (4,)},
    ),
    "along the size": (
        """t0 = Unique(a) t1 = LayerNormalization<axis=0>(a, half) t2 = Einsum<equation="ij->j">(a)
        f = ReduceMax<keepdims=0>(x) k = Cast<to=7>(f) t3 = Range(s0, k, s1)""",
        NEVER_EMPTY,
        {},
    ),
    "layout": (
        """t0 = Transpose(a) t1 = Reshape(t0, last) u = Unsqueeze(b, c1) pairs = Sub(u, a)
        t2 = Flatten<axis=2>(pairs) s = Concat<axis=0>(c2, n, c2) t3 = Reshape<allowzero=1>(a, s) t4 = NonZero(t3)
        t5 = Reshape(a, pair)""",
        EMPTY_TOO,
        {"pair": [-1, 2]},
    ),
    "pieces": (
        """t0 = Concat<axis=0>(a, x, b, a) g = Gather(x, i) t1 = Concat<axis=1>(a, g)
        t2, t3 = Split<axis=1, num_outputs=2>(a) both = Concat<axis=0>(n, m) ab = Concat<axis=0>(a, b)
        t4, t5 = Split(ab, both) r = Concat<axis=0>(c2, n) t6 = Tile(b, r) rest = Sub(c9, n)
        pads = Concat<axis=0>(c0, c1, rest, last) t7 = Pad(a, pads, half)""",
        EMPTY_TOO,
        {},
    ),
    "slices": (
        """t0 = Slice(a, c0, c2) t1 = Slice(x, n, far) t2 = Slice(a, last, near, c0, last)
        t3 = Slice(a, c1, last, c0, c2) back = Neg(m) t4 = Slice(a, back, far) t5 = Slice(x, n, m, c1, last)
        t6 = Slice(a, c1, c3, c1)""",
        EMPTY_TOO,
        {},
    ),
    "made_to_size": (
        """t0 = ConstantOfShape<value=int32[1] {7}>(shape) t1 = Range(s1, count, s2) down = Neg(s1)
        t2 = Range(count, s0, down) s = Concat<axis=0>(n, c1, c1) t3 = Expand(b, s) flags = Cast<to=7>(p)
        kept = ReduceSum(flags) t4 = ConstantOfShape(kept)""",
        EMPTY_TOO,
        {},
    ),
    "indices": (
        """t0 = Gather<axis=1>(a, c2) r = Range(s0, count, s1) back = Sub(r, count) t1 = Gather(a, back)
        column = Unsqueeze(back, c1) t2 = GatherND(a, column) t3 = GatherElements(a, column) wild = Div(big, back)
        big_ = Add(wild, wild) near_ = Div(big_, big) t4 = Gather(x, near_)
        t5 = ScatterND<reduction="add">(x, column, a) wide = Expand(column, shape) t6 = ScatterElements(x, wide, a)
        t7 = ScatterND<reduction="mul">(a, column, a)""",
        EMPTY_TOO,
        {"big": 1000},
    ),
    "reductions": (
        """t0 = ReduceSum(a, c0) t1 = ReduceMax<keepdims=0>(a, c0) t2 = ReduceMin(a, c1) t3 = ReduceMean(a, c0)
        t4 = ReduceProd(a) t5 = ReduceLogSumExp(a, c0) t6 = ArgMax(a)
        t7 = ArgMin<select_last_index=1, keepdims=0>(a) t8 = Softmax<axis=0>(a) t9 = CumSum<reverse=1>(a, s0)""",
        NEVER_EMPTY,
        {},
    ),
    "layers": (
        """t0 = Gemm<transB=1, alpha=2.0>(a, w, bias) t1 = Gemm<transA=1>(a, a) t2 = MatMul(a, scale)
        t3 = LayerNormalization(a, scale) s = Concat<axis=0>(n, c1, c2, c2) images = Reshape(a, s)
        c = Conv(images, filters) rows = Concat<axis=0>(n, last) f = Reshape(c, rows) t4 = Gemm(f, w)""",
        NEVER_EMPTY,
        {"w": (3, 4), "bias": (3,), "scale": (4,), "filters": (3, 1, 2, 2)},
    ),
    "selection": (
        """k = Min(n, c2) t0, t1 = TopK<axis=0>(a, k) t2, t3 = TopK<axis=0, largest=0>(a, n)
        t4, t5 = TopK<axis=0>(x, m) positive = Greater(a, zero) flat = Reshape(positive, last)
        t6 = Compress(a, flat) t7 = Compress<axis=1>(a, some)""",
        EMPTY_TOO,
        {"some": [True, False, True]},
    ),
}


def mask(count, seed=0):
    return np.random.default_rng(seed).permutation(7) < count


def rows_model(nodes, **weights):
    return model_of("float[7,4] x, bool[7] p, bool[7] q", ROWS_OF_X + nodes, **weights)


@pytest.mark.parametrize(("nodes", "counts", "weights"), CARRIED.values(), ids=CARRIED)
def test_ops_carry_a_size(forge, nodes, counts, weights):
    model = rows_model(nodes, **weights)
    built = forge.model(model, verify=False)
    for count in counts:
        for other in (1, 4):
            assert_agrees(built, model, values((7, 4), seed=count), mask(count), mask(other, seed=1))


def test_the_largest_shapes_are_as_small_as_the_model_allows(forge):
    nodes = """k = Min(n, c2) t0, best = TopK<axis=0>(a, k) t1 = Slice(a, c0, c3) t2 = Concat<axis=0>(t0, t1)
        rest = Sub(c9, n) pads = Concat<axis=0>(c0, c0, rest, c0) t3 = Pad(a, pads) rows = Concat<axis=0>(n, last)
        t4 = Reshape(a, rows)"""
    ports = forge.model(rows_model(nodes), verify=False).manifest.outputs
    expected = [([2, 4], True), ([3, 4], True), ([5, 4], True), ([9, 4], None), ([7, 4], True)]
    assert [(port.shape, port.bounded) for port in ports] == expected


# Nodes; the sizes n and m that fit; those that do not.
MISFITS = [
    ("t0 = Add(a, b)", [(3, 3), (1, 4), (4, 1), (0, 1)], [(2, 3), (0, 2)]),
    ("t0 = Gather(a, m)", [(4, 3)], [(3, 3), (0, 0)]),
    ("t0, t1 = TopK<axis=0>(a, c3) t2 = Concat<axis=1>(a, b)", [(3, 3), (7, 7)], [(2, 2), (4, 5)]),
    ("wide = Unsqueeze(x, c0) t0 = Gather(wide, n)", [(0, 0)], [(1, 0)]),
    ("t0 = ScatterND(a, at, row)", [(3, 0)], [(2, 0)]),
]


@pytest.mark.parametrize(("nodes", "fitting", "others"), MISFITS, ids=[row[0] for row in MISFITS])
def test_sizes_that_do_not_fit_fail_the_run(forge, nodes, fitting, others):
    model = rows_model(nodes, at=[[-3]], row=(1, 4))
    built, x = forge.model(model, verify=False), values((7, 4))
    for n, m in fitting:
        assert_agrees(built, model, x, mask(n), mask(m, seed=1))
    for n, m in others:
        with pytest.raises(RuntimeError, match="code 1"):
            built(x, mask(n), mask(m, seed=1))


def test_squeezing_all_axes_fails_the_run_that_would_give_another_rank(forge):
    model, x = rows_model("t0 = Squeeze(a)"), values((7, 4))
    assert_agrees(built := forge.model(model, verify=False), model, x, mask(3), mask(3))
    with pytest.raises(RuntimeError, match="code 1"):
        built(x, mask(1), mask(1))


def test_callers_get_the_real_shape(forge):
    built = forge.model(model_of("float[2,3] x", "t0 = NonZero(x)"), name="found")
    x, out = np.float32([[0, 1, 0], [2, 0, np.nan]]), np.full((2, 6), -1)
    with Bundle(built.folder) as bundle:
        (result,) = bundle(x, out=[out])
        assert_identical(result, np.array([[0, 1, 1], [1, 0, 2]]))
        assert out.ravel()[:6].tolist() == [0, 1, 1, 1, 0, 2] and np.shares_memory(result, out)
        assert bundle(np.zeros_like(x))[0].shape == (2, 0)

    library = ctypes.CDLL(built.folder / "libfound.so")
    library.found_create.restype, library.found_output_shape.restype = ctypes.c_void_p, ctypes.POINTER(ctypes.c_int64)
    context = ctypes.c_void_p(library.found_create(1))
    assert library.found_output_shape(context, 0)[:2] == [2, 6], "before a run it is the largest"
    library.found_destroy(context)
    assert "at most int64[2, 6]" in (built.folder / "found.h").read_text()


@pytest.mark.parametrize("dtype", ["float", "float16", "int64"])
def test_sorting_is_stable(forge, dtype):
    nodes = """t0, t1 = TopK(x, many) t2, t3 = TopK<axis=0, largest=0>(x, c2)"""
    if dtype != "float16":  # ONNX Runtime has no such Unique.
        nodes += """ t4, t5, t6, t7 = Unique<sorted=0>(x) t8, t9, t10, t11 = Unique<axis=1>(x)"""
    model = model_of(f"{dtype}[3,20000] x", nodes, many=[700])
    x = (
        values((3, 20000))
        .round()
        .astype(onnx.helper.tensor_dtype_to_np_dtype(model.graph.input[0].type.tensor_type.elem_type))
    )
    assert_agrees(forge.model(model, verify=False), model, x + 0)


def test_nan_sorts_last(forge):
    x = np.float32([1, np.nan, np.inf, -np.inf, np.nan, 1])
    model = model_of("float[6] x", "v, t0 = TopK<largest=0>(x, c6) w, t1 = TopK(x, c3) t2 = Unique(x)")
    ascending, descending, unique = forge.model(model, verify=False)(x)
    assert_identical(ascending, np.argsort(x, kind="stable"))
    assert descending.tolist() == [1, 4, 2]
    assert_identical(unique, np.unique(x))


@pytest.mark.parametrize(
    "options", [{"kernels": "reference"}, *({"target": name} for name in ONE_OF_EACH_WIDTH[::2])], ids=str
)
def test_suppression_decides_ties_as_onnxruntime_does(forge, options):
    nodes = """t0 = NonMaxSuppression(boxes, scores, far, half, zero) t1 = NonMaxSuppression(boxes, scores, c5)
        t2 = NonMaxSuppression<center_point_box=1>(boxes, scores, limit, overlap)"""
    model = model_of("float[2,300,4] boxes, float[2,3,300] scores, int64[1] limit, float[1] overlap", nodes)
    built = forge.model(model, verify=False, **options)
    for seed, (limit, overlap) in enumerate([(40, 1 / 3), (0, 0.5), (1000, 1), (-1, 0)]):
        # On a coarse grid, scores tie, ratios meet the threshold, and boxes are flat or flipped.
        boxes, scores = values((2, 300, 4), seed=seed).round(), values((2, 3, 300), seed=seed + 9).round()
        assert_agrees(built, model, boxes, scores, np.array([limit]), np.float32([overlap]))


def test_a_detector_ends_in_suppression(forge):
    """As torchvision exports it: a threshold, boxes moved apart by class, suppression, and the best few."""
    nodes = """best = ReduceMax<keepdims=0>(classes, c1) label = ArgMax<axis=1, keepdims=0>(classes)
        good = Greater(best, floor) where = NonZero(good) rows = Transpose(where) b = GatherND(boxes, rows)
        s = GatherND(best, rows) l = GatherND(label, rows) lf = Cast<to=1>(l) apart = Mul(lf, span)
        offsets = Unsqueeze(apart, c1) moved = Add(b, offsets) batch = Unsqueeze(moved, c0)
        scores = Unsqueeze(s, two_axes) chosen = NonMaxSuppression(batch, scores, far, half)
        column = Gather<axis=1>(chosen, c2) all = Squeeze(column, c1) keep = Slice(all, c0, c9)
        t0 = Gather(b, keep) t1 = Gather(s, keep) t2 = Gather(l, keep)"""
    model = model_of(
        "float[200,4] boxes, float[200,3] classes", nodes, floor=np.float32(1), span=np.float32(20), two_axes=[0, 1]
    )
    built = forge.model(model)
    assert [port.shape for port in built.manifest.outputs] == [[9, 4], [9], [9]]
    for shift in (0, 2.95, 9):
        assert_agrees(built, model, values((200, 4)), values((200, 3), seed=1) - np.float32(shift))


def test_scatters(forge):
    reductions = enumerate(["none", "add", "mul", "max", "min"])
    nodes = " ".join(
        f't{n} = ScatterElements<axis=1, reduction="{r}">(x, i, u) t1{n} = ScatterND<reduction="{r}">(x, j, v)'
        for n, r in reductions
    )
    model = model_of("float[4,5,3] x, int32[2,6,3] i, int64[9,2] j", nodes, u=(2, 6, 3), v=(9, 3))
    built, random = forge.model(model, verify=False), np.random.default_rng(0)
    x, i, j = values((4, 5, 3)), random.integers(-5, 5, (2, 6, 3), "int32"), random.integers(-4, 4, (9, 2))
    assert_agrees(built, model, x, i, j)
    for bad_i, bad_j in [(i + 5, j), (i - 5, j), (i, j * [0, 2]), (i, j - 2**62)]:
        with pytest.raises(RuntimeError, match="code 1"):
            built(x, bad_i, bad_j)


def test_an_integer_mean_rounds_down_and_does_not_overflow(forge):
    most = np.iinfo("int64").max
    model = model_of(
        "int64[3] x", 't0 = ScatterElements<reduction="mean">(x, i, u)', 29, i=[0, 0, 1], u=[most, most - 4, -4]
    )
    assert forge.model(model, verify=False)(np.array([most, 1, 5])).tolist() == [(3 * most - 4) // 3, -2, 5]


def test_max_unpool(forge):
    model = model_of(
        "float[1,2,2,2] x",
        "t0 = MaxUnpool<kernel_shape=[2,3], strides=[2,2], pads=[0,1,0,0]>(x, i)",
        i=np.arange(8).reshape(1, 2, 2, 2) * 4 + 1,
    )
    assert_agrees(forge.model(model), model, values((1, 2, 2, 2)))
