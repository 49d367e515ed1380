"""Libraries with dynamic dimensions, held against ONNX Runtime."""

import numpy as np

from ops.plugins import load_registry
from tests.support.building import parse_model, run_onnxruntime, values
from workers.verification.libraries import guarded_library

# Each kind of convolution, a pyramid whose levels must fit, and a head.
PYRAMID = parse_model(
    """g (float[n,3,h,w] x) => (heat, scores) {
        a = Conv<pads=[1,1,1,1], strides=[2,2]>(x, first) b = Relu(a) c = Conv<pads=[1,1,1,1]>(b, square)
        d = Conv<group=16, pads=[1,1,1,1], strides=[2,2]>(c, depthwise) e = HardSwish(d) f = Conv(e, pointwise)
        up = Resize(f, "", twice) sum = Add(up, c) both = Concat<axis=1>(sum, b)
        heat = ConvTranspose<strides=[2,2]>(both, back)
        g = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(f) h = GlobalAveragePool(g) i = Flatten(h) j = Gemm(i, dense)
        scores = Softmax(j) }""",
    first=(16, 3, 3, 3),
    square=(16, 16, 3, 3),
    depthwise=(16, 1, 3, 3),
    pointwise=(16, 16, 1, 1),
    back=(32, 2, 2, 2),
    dense=(16, 10),
    twice=np.float32([1, 1, 2, 2]),
)
PYRAMID_DIMS = {"n": {"max": 3, "typical": 1}, "h": {"max": 72, "step": 4}, "w": {"max": 100, "typical": 40}}
PYRAMID_SHAPES = [(3, 3, 72, 100), (1, 3, 4, 3), (2, 3, 20, 67), (1, 3, 44, 12)]

# With the shape arithmetic that PyTorch exports.
ATTENTION = parse_model(
    """g (int64[batch,tokens] ids, float[batch,tokens] mask) => (y) {
        shape = Shape(ids) n = Gather(shape, s1) at = Range(s0, n, s1) p = Gather(places, at) e = Gather(words, ids)
        s = Add(e, p) x = LayerNormalization(s, gain) split = Concat<axis=0>(shape, heads)
        q0 = MatMul(x, wq) q1 = Reshape(q0, split) q = Transpose<perm=[0,2,1,3]>(q1) k = Transpose<perm=[0,2,3,1]>(q1)
        scores = MatMul(q, k) m = Unsqueeze(mask, middle) masked = Add(scores, m) weights = Softmax(masked)
        mixed = MatMul(weights, q) back = Transpose<perm=[0,2,1,3]>(mixed) whole = Concat<axis=0>(shape, rest)
        joined = Reshape(back, whole) y = MatMul(joined, wo) }""",
    words=(50, 48),
    places=(80, 48),
    gain=(48,),
    wq=(48, 48),
    wo=(48, 35),
    heads=[3, 16],
    middle=[1, 2],
    rest=[-1],
    s0=0,
    s1=1,
)
ATTENTION_DIMS = {"batch": {"max": 4}, "tokens": {"max": 80}}


def tokens(*shape):
    return [abs(values(shape, "int64")) % 50, values(shape)]


def assert_agrees_in_turn(built, model, calls, tolerance=1e-4):
    """Between guards, and on one context, where a run at the largest sizes has left NaN."""
    target = load_registry().target(built.manifest.target)
    with guarded_library(built.folder, built.manifest, target, None) as run:
        run([np.full(port.shape, np.nan if "float" in port.dtype else 0, port.dtype) for port in built.manifest.inputs])
        for inputs in calls:
            for got, want in zip(run(inputs), run_onnxruntime(model, *inputs), strict=True):
                scale, shapes = np.abs(want).max(initial=1), str([each.shape for each in inputs])
                np.testing.assert_allclose(got, want, tolerance, tolerance * scale, err_msg=shapes, strict=True)


def with_dimensions(model, *shapes):
    """A copy whose inputs have these shapes, in which a string is a dimension and None keeps the size."""
    model = type(model).FromString(model.SerializeToString())
    for port, shape in zip(model.graph.input, shapes, strict=False):
        for dim, name in zip(port.type.tensor_type.shape.dim, shape, strict=False):
            if name:
                dim.dim_param = name
    return model
