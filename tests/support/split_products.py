"""float32 products for the kernels that split them into bfloat16 pieces."""

import numpy as np
from onnx.reference import ReferenceEvaluator

from tests.support.building import parse_model

LAYERS = """g (float[70,75] a, float[3,17,64] b, float[3,25,64] c, float[130,2100] d, float[2,20,9,7] image,
               float[1,3,21,17] photo, float[2,21,5,4] residual) => (dense, batched, deep, strided, stem) {
    biased = Gemm<transB=1>(a, w, bias) dense = Relu(biased)
    t = Transpose<perm=[0,2,1]>(c) batched = MatMul(b, t)
    deep = MatMul(d, long)
    conv = Conv<pads=[1,1,1,1], strides=[2,2]>(image, filters) strided = Add(conv, residual)
    stem = Conv<pads=[2,1,0,3], dilations=[1,2]>(photo, wide)
}"""
WEIGHTS = {"w": (83, 75), "bias": (83,), "long": (2100, 32), "filters": (21, 20, 3, 3), "wide": (16, 3, 5, 3)}


def exact_layers():
    """A model with tails along each axis, its inputs, and its outputs. All are integers that float32 holds exactly.

    Most operands are small, and a few need two pieces.
    """
    random = np.random.default_rng(0)

    def drawn(shape):
        values = random.integers(-3, 4, shape)
        return np.where(random.random(shape) < 0.01, random.integers(-600, 600, shape), values).astype("float32")

    model = parse_model(LAYERS, **{name: drawn(shape) for name, shape in WEIGHTS.items()})
    shapes = {port.name: [n.dim_value for n in port.type.tensor_type.shape.dim] for port in model.graph.input}
    inputs = {name: drawn(shape) for name, shape in shapes.items()}
    return model, list(inputs.values()), ReferenceEvaluator(model).run(None, inputs)
