from collections import Counter

import numpy as np
import onnx

from tests.support.building import parse_model, run_onnxruntime
from tests.workers.verification.helpers import npz


def samples(count, *shape, seed=0):
    return np.random.default_rng(seed).standard_normal((count, *shape)).astype("float32")


def build(forge, model, arrays=None, **options):
    """`arrays` are the data set's, or its one input."""
    arrays = {"input_0": arrays} if isinstance(arrays, np.ndarray) else arrays
    files = {"net.onnx": model.SerializeToString()} | ({"dataset.npz": npz(**arrays)} if arrays else {})
    return forge.files(files, **options)


def source_outputs(model, xs):
    return np.stack([run_onnxruntime(model, x)[0] for x in xs])


def cosine(a, b):
    a, b = (np.asarray(each, "float64").ravel() for each in (a, b))
    return a @ b / np.linalg.norm(a) / np.linalg.norm(b)


def relative_error(got, want):
    return np.linalg.norm(np.asarray(got, "float64") - want) / np.linalg.norm(want.astype("float64"))


def graph_of(built):
    return onnx.load(built.folder / "model.onnx").graph


def op_counts(built):
    return Counter(node.op_type for node in graph_of(built).node)


def residual_net():
    return parse_model(
        """net (float[1,3,12,12] x) => (float[1,5] y) {
            [stem] a = Conv<pads=[1,1,1,1]>(x, w0)
            b = BatchNormalization(a, gain, shift, mean, variance)
            c = Relu(b)
            d = MaxPool<kernel_shape=[2,2], strides=[2,2]>(c)
            [inner] e = Conv<pads=[1,1,1,1]>(d, w1, b1)
            f = Add(e, d)
            g = Relu(f)
            h = GlobalAveragePool(g)
            i = Flatten(h)
            [head] y = Gemm<transB=1>(i, w2, b2) }""",
        w0=(8, 3, 3, 3),
        gain=np.geomspace(0.5, 2, 8, dtype="float32"),
        shift=(8,),
        mean=(8,),
        variance=np.linspace(0.5, 2, 8, dtype="float32"),
        w1=(8, 8, 3, 3),
        b1=(8,),
        w2=(5, 8),
        b2=(5,),
    )


def one_fragile_layer():
    """One feature before `fragile` is a thousand times the others, and its weights undo that."""
    random, gains = np.random.default_rng(2), np.float32([1000] + [1] * 15)
    w0, w1, w2, w3 = (random.standard_normal((4, 16, 16)) / 4).astype("float32")
    return parse_model(
        """net (float[2,16] x) => (float[2,16] y) {
            [first] a = MatMul(x, w0)
            b = Tanh(a)
            spread = Mul(b, gains)
            [fragile] c = MatMul(spread, w1)
            d = Tanh(c)
            [third] e = MatMul(d, w2)
            f = Tanh(e)
            [last] y = MatMul(f, w3) }""",
        gains=gains,
        w0=w0,
        w1=w1 / gains[:, None],
        w2=w2,
        w3=w3,
    )
