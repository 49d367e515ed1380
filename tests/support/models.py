"""Small ONNX models, and ways to compare a build with ONNX Runtime."""

import numpy as np
import onnx

from tests.support.building import parse_model


def assert_close(got, want, of_largest=1e-5):
    (want,) = want if isinstance(want, list) else [want]
    assert got.shape == want.shape
    np.testing.assert_allclose(got, want, 0, of_largest * np.abs(want[np.isfinite(want)]).max())


def softmax(x):
    with np.errstate(invalid="ignore"):
        weights = np.exp(x.astype("float64") - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def assert_matches(got, want):
    for ours, theirs in zip([got] if isinstance(got, np.ndarray) else got, want, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_allclose(
            ours, theirs, 1e-4, 1e-5 * max(1, np.nanmax(np.abs(theirs.astype(float)), initial=0))
        )


def floats(*numbers):
    return np.array(numbers, "float32")


UNARY = (
    "Abs Acosh Asinh Atan Ceil Cos Cosh Elu Erf Exp Floor Gelu GlobalAveragePool GlobalMaxPool HardSigmoid HardSwish"
)
UNARY += (
    " IsInf IsNaN LeakyRelu Log LogSoftmax Mish Neg Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softmax"
)
UNARY += " Softplus Softsign Sqrt Tanh ThresholdedRelu Flatten Transpose Trilu Identity GlobalLpPool"
BINARY = "Add Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mul PRelu Sub Sum Mod<fmod=1>"
REDUCE = "L1 L2 LogSumExp Max Mean Min Prod Sum SumSquare"
# Nodes from `x`, a float[2,6,7,9], to `y`; the opset; the weights.
ROWS = [
    (" ".join(f"t{n} = {op}(x)" for n, op in enumerate(UNARY.split())), 21, {}),
    (" ".join(f"t{n} = {op}(x, w)" for n, op in enumerate(BINARY.split())), 21, {"w": (6, 1, 9)}),
    (" ".join(f"t{n} = Reduce{op}<keepdims={n % 2}>(x, a)" for n, op in enumerate(REDUCE.split())), 21, {"a": [1, -2]}),
    ("t0 = ReduceMean<axes=[0, 3]>(x) t1 = ReduceSum(x) t2 = Softmax<axis=2>(x) t3 = Squeeze(t1) t4 = Unsqueeze<axes=[0, -1]>(x)", 11, {}),
    ("t0 = Clip<min=-1.0>(x) t1 = Pad<pads=[0,0,1,2,0,0,3,-1], value=2.0>(x) t2 = Slice<starts=[1], ends=[-1], axes=[2]>(x)", 9, {}),
    ("t0 = Upsample(x, s) t1 = Upsample<mode=\"linear\">(x, s) t2 = Dropout(x)", 9, {"s": floats(1, 1, 2, 1.5)}),
    ("t0 = Resize(x, s) t1 = Resize<mode=\"linear\">(x, s)", 10, {"s": floats(1, 1, 0.6, 1.7)}),
    ("t0 = Resize<mode=\"linear\">(x, , s) t1 = Resize<mode=\"cubic\">(x, , s) t2 = Resize(x, , s)", 19, {"s": floats(1, 1, 0.6, 1.7)}),
    ('t0 = Resize<mode="linear", coordinate_transformation_mode="align_corners">(x, , , s)', 19, {"s": [2, 6, 10, 4]}),
    ("t0 = ArgMax<axis=1>(x) r = Round(x) t1 = ArgMin<axis=-1, select_last_index=1, keepdims=0>(r)", 21, {}),
    ("t0 = Cast<to=6>(x) t1 = Cast<to=10>(x) t2 = Cast<to=9>(t0) t3 = Where(t2, x, w) t4 = Div(t0, d) t5 = Pow(x, d)", 21, {"w": (9,), "d": np.int32(-3)}),
    ("t0 = Clip(x, a, b) t1 = Pad(x, p, b) t2 = Pad<mode=\"reflect\">(x, p)", 21, {"a": np.float32(-1), "b": np.float32(2), "p": [0, 1, 0, 2, 0, 0, 3, 1]}),
    ("t0, t1, t2, t3 = Split<axis=2, num_outputs=4>(x) t4, t5 = Split<axis=1>(x, s) t6 = Tile(t4, r)", 21, {"s": [1, 5], "r": [1, 3, 1, 2]}),
    ("t0 = Slice(x, s, e, a, k) t1 = Expand(x, wide) t2 = CumSum<reverse=1>(x, one)", 21, {"s": [-1, 1], "e": [-99, 2**63 - 1], "a": [3, 1], "k": [-2, 3], "wide": [3, 1, 1, 1, 1], "one": 1}),
    ("t0 = Gather<axis=2>(x, i) t1 = GatherElements<axis=1>(x, j)", 21, {"i": [[-1, 0], [3, 3]], "j": np.arange(-4, 4).reshape(2, 2, 2, 1)}),
    ("t0 = Conv<strides=[2,1], pads=[1,0,2,1], dilations=[1,2]>(x, w, b)", 21, {"w": (37, 6, 3, 2), "b": (37,)}),
    ('t0 = Conv<group=2, auto_pad="SAME_LOWER", strides=[2,2]>(x, w) t1 = Conv<group=6, pads=[2,2,2,2]>(x, d)', 21, {"w": (8, 3, 2, 2), "d": (6, 1, 5, 5)}),
    ("a = Reshape(x, s1) t0 = Conv(a, w1) b = Reshape(x, s3) t1 = Conv(b, w3) t2 = Conv(x, x)", 21, {"s1": [0, 6, -1], "w1": (5, 6, 4), "s3": [1, 2, 6, 7, 9], "w3": (4, 2, 2, 3, 3)}),
    ("t0 = ConvTranspose<strides=[2,3], pads=[1,0,0,1], output_padding=[1,0], group=2>(x, w, b)", 21, {"w": (6, 5, 3, 3), "b": (10,)}),
    ("t0 = ConvTranspose<strides=[2,2], output_shape=[14,18]>(x, w)", 21, {"w": (6, 2, 3, 3)}),
    ('t0 = MaxPool<kernel_shape=[3,2], strides=[2,2], ceil_mode=1>(x) t1 = MaxPool<kernel_shape=[2,2], auto_pad="SAME_LOWER">(x)', 21, {}),
    ("t0 = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], strides=[2,2]>(x) t1 = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(x)", 21, {}),
    ("v = Abs(w) t0 = BatchNormalization(x, w, w, w, v) t1 = InstanceNormalization(x, w, v) t2 = LRN<size=3, alpha=0.5>(x)", 21, {"w": (6,)}),
    ("t0, t1, t2 = LayerNormalization<axis=-2>(x, w, w)", 21, {"w": (7, 9)}),
    ("f = Flatten<axis=2>(x) t0 = Gemm<transB=1, alpha=0.5, beta=2.0>(f, w, b) t1 = MatMul(x, v) t2 = MatMul(x, m)", 21, {"w": (21, 63), "b": (21,), "v": (9,), "m": (9, 40)}),
    ("a = Reshape(x, s) t0 = DepthToSpace<blocksize=3>(a) t1 = SpaceToDepth<blocksize=3>(t0) t2 = LpPool<kernel_shape=[2,2]>(x)", 21, {"s": [2, 9, 7, 6]}),
    ("t0 = QuantizeLinear(x, s, z) t1 = DequantizeLinear(t0, s, z)", 19, {"s": np.float32(0.03), "z": np.int8(3)}),
    ("grid = AffineGrid(theta, size) b = Slice(x, zero, two, three) c = Tanh(b) t0 = GridSample(x, grid) t1 = GridSample(x, c)", 20, {"theta": (2, 2, 3), "size": [2, 6, 4, 5], "zero": [0], "two": [2], "three": [3]}),
]  # fmt: skip


def model_of_row(nodes, opset, weights):
    model = parse_model(f"g (float[2,6,7,9] x) => () {{ {nodes} }}", opset, **weights)
    results = (name for node in model.graph.node for name in node.output if name[0] == "t")
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, results))
    return model


def classifier():
    text = """g (float[N,3,H,W] image) => (float[N,10] scores) {
        [conv] a = Conv<pads=[1,1,1,1]>(image, w1, b1)
        [norm] b = BatchNormalization(a, b1, b1, b1, variance)
        [relu] features = Relu(b)
        [depthwise] c = Conv<pads=[1,1,1,1], group=16>(features, w2)
        [residual] d = Add(c, features)
        [pool] e = GlobalAveragePool(d)
        size = Shape<end=1>(e)
        flat = Concat<axis=0>(size, rest)
        f = Reshape(e, flat)
        [dense] logits = MatMul(f, w3)
        scores = Softmax(logits) }"""
    return parse_model(
        text, w1=(16, 3, 3, 3), b1=(16,), variance=np.ones(16, "float32"), w2=(16, 1, 3, 3), w3=(16, 10), rest=[-1]
    )


IMAGE = [{"name": "image", "shape": [2, 3, 20, 24]}]
