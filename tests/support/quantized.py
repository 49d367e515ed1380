"""Quantised models whose results are exact, so that a library must give ONNX Runtime's very bits."""

import numpy as np
import onnx
from onnx import helper

from benchmarks.networks import Network
from tests.support.building import assert_identical, run_onnxruntime

# For the tests of passes: a target that stores bytes, two scales and a zero point, and a model that uses them.
VNNI = "x86-64-v4-vnni"
GRIDS = {"s": np.float32(0.1), "t": np.float32(0.03), "z": np.uint8(77)}
TWO_LAYERS = """g (uint8[1, 16, 6, 6] x) => (y) {
    filters = DequantizeLinear(w, t)
    a = DequantizeLinear(x, s, z) b = Conv(a, filters) c = Relu(b) d = QuantizeLinear(c, t, z)
    e = DequantizeLinear(d, t, z) f = Conv(e, filters) y = QuantizeLinear(f, s, z)
}"""


class Quantized(Network):
    """Every scale is a power of two, so no float is rounded, and ties are common."""

    def __init__(self):
        super().__init__()
        del self.model.graph.input[:]
        self.arrays, self.outputs = [], []

    def drawn(self, shape, dtype):
        if dtype == "float32":
            return (self._random.integers(-300, 300, shape) / 64).astype(dtype)
        limits = np.iinfo(dtype)
        # A quarter are at the limits, where a sum of two products would saturate 16 bits.
        anywhere = self._random.integers(limits.min, limits.max + 1, shape)
        extreme = self._random.choice([limits.min, limits.max], shape)
        return np.where(self._random.random(shape) < 0.25, extreme, anywhere).astype(dtype)

    def given(self, array):
        name, kind = f"x{len(self.arrays)}", helper.np_dtype_to_tensor_dtype(array.dtype)
        self.model.graph.input.append(helper.make_tensor_value_info(name, kind, array.shape))
        self.arrays.append(array)
        return name

    def input(self, shape, dtype):
        return self.given(self.drawn(shape, dtype))

    def grid(self, scale, zero_point, dtype):
        return self.constant(np.asarray(scale, "float32")), self.constant(np.asarray(zero_point, dtype))

    def rounded(self, x, scale, zero_point=3, dtype="int8"):
        grid = self.grid(scale, zero_point, dtype)
        return self.op("DequantizeLinear", self.op("QuantizeLinear", x, *grid), *grid)

    def quantized_weights(self, *shape, axis=0, dtype="int8", zero_point=0):
        scales = 2.0 ** self._random.integers(-9, -6, shape[axis])
        grid = self.grid(scales, np.full(shape[axis], zero_point), dtype)
        return self.op("DequantizeLinear", self.constant(self.drawn(shape, dtype)), *grid, axis=axis)

    def conv(self, x, channels, filters, size, group=1, dtype="int8", zero_point=0, **window):
        weights = self.quantized_weights(filters, channels // group, size, size, dtype=dtype, zero_point=zero_point)
        bias = self.constant(self.drawn(filters, "float32"))
        return self.op("Conv", x, weights, bias, group=group, **{"pads": [size // 2] * 4} | window)

    def finished(self):
        return self.ending_in(*self.outputs)

    def check(self, results, wanted=None):
        for name, got, want in zip(
            self.outputs, results, wanted or run_onnxruntime(self.model, *self.arrays), strict=True
        ):
            try:
                assert_identical(got, want)
            except AssertionError as error:
                raise AssertionError(f"{name}: {error}") from None


def integer_products():
    """With tails along each axis, and each kind of zero point. Also their results by ONNX's reference, in NumPy."""
    net = Quantized()

    def product(op_type, x, w, types, zero_points=((), ()), is_fixed=True, **attrs):
        operand = net.constant if is_fixed else net.given
        zeros = [operand(net.drawn(shape, dtype)) for shape, dtype in zip(zero_points, types, strict=False)]
        net.outputs.append(net.op(op_type, net.input(x, types[0]), operand(net.drawn(w, types[1])), *zeros, **attrs))

    u8_s8, s8_s8, u8_u8, s8_u8 = ("uint8", "int8"), ("int8", "int8"), ("uint8", "uint8"), ("int8", "uint8")
    product("MatMulInteger", (13, 67), (67, 83), u8_s8, zero_points=())
    product("MatMulInteger", (1, 4202), (4202, 17), s8_u8, ((), (17,)))
    product("MatMulInteger", (37, 96), (96, 40), u8_s8)
    product("MatMulInteger", (5, 3), (3, 2), s8_s8, ((),))
    product("MatMulInteger", (6, 9), (9, 1), u8_u8)
    product("MatMulInteger", (2, 7, 37), (2, 37, 21), u8_u8, is_fixed=False)
    product("ConvInteger", (1, 8, 4, 15), (17, 8, 3, 2), u8_s8, ((),), strides=[1, 2], pads=[1] * 4)
    product("ConvInteger", (1, 3, 11, 9), (20, 3, 3, 3), u8_s8, ((),), strides=[2, 2], pads=[1, 0, 1, 2])
    product("ConvInteger", (2, 10, 5, 6), (6, 5, 2, 3), s8_u8, group=2, dilations=[2, 1], pads=[1] * 4)
    product("ConvInteger", (1, 22, 4, 5), (9, 22, 1, 1), s8_s8, ((),))
    product("ConvInteger", (1, 19, 7, 11), (19, 1, 3, 3), s8_s8, ((),), group=19, pads=[1] * 4)
    product("ConvInteger", (1, 3, 9, 9), (3, 1, 5, 5), u8_s8, ((),), group=3, strides=[2, 2], pads=[2] * 4)
    product("ConvInteger", (1, 17, 12), (17, 1, 3), u8_u8, group=17)
    feed = {port.name: array for port, array in zip(net.finished().graph.input, net.arrays, strict=True)}
    return net, onnx.reference.ReferenceEvaluator(net.model).run(None, feed)


def qdq_network(dtype="int8"):
    """A residual block, a depthwise layer, pools, a concatenation of two grids, a table, and a classifier."""
    net, zero = Quantized(), 3 if dtype == "int8" else 131

    def rounded(x, scale, shift=0):
        return net.rounded(x, scale, zero + shift, dtype)

    x = rounded(net.input((1, 3, 18, 20), "float32"), 2**-5)
    x = rounded(net.op("Relu", net.conv(x, 3, 64, 3, strides=[2, 2])), 2**-4, -131)
    y = rounded(net.conv(rounded(net.conv(x, 64, 24, 1), 2**-2), 24, 64, 3, dtype="uint8", zero_point=120), 1, 8)
    x = rounded(net.op("Relu", net.op("Add", x, y)), 2**-1, -100)
    bounds = (net.constant(np.float32(each)) for each in (-6, 6))
    y = rounded(net.op("Clip", net.conv(x, 64, 64, 3, group=64), *bounds), 2**-4)
    squared = rounded(net.op("Floor", net.op("Mul", y, y)), 2**-2, -131)
    x = rounded(net.op("Concat", x, squared, axis=1), 2**-1, -60)
    x = net.op(
        "MaxPool", net.op("Pad", x, net.constant(np.array([0, 0, 1, 0] * 2))), kernel_shape=[3, 3], strides=[2, 2]
    )
    net.outputs.append(x := rounded(net.conv(x, 128, 8, 1), 4))
    x = rounded(net.op("AveragePool", x, kernel_shape=[2, 2], strides=[2, 2]), 2)
    net.outputs.append(net.op("Gemm", net.op("Flatten", x), net.quantized_weights(10, 32), transB=1))
    net.finished()
    return net


def bfloat16_products():
    """Of small whole numbers, whose sums are exact in any order. The first has an infinity in a repeated term."""
    net = Quantized()

    def whole(*shape):
        return net._random.integers(1, 40, shape).astype("float32") * net._random.choice(np.float32([-1, 1]), shape)

    def rounded(array):
        narrow = net.op("Cast", net.given(array * np.float32(1.001)), to=onnx.TensorProto.BFLOAT16)
        return net.op("Cast", narrow, to=onnx.TensorProto.FLOAT)

    def product(op_type, x, w, *bias, **attrs):
        net.outputs.append(net.op(op_type, rounded(x), net.constant(w), *map(net.constant, bias), **attrs))

    x = whole(9, 33)
    x[2, 31] = np.inf
    product("MatMul", x, whole(33, 21))
    product("Gemm", whole(35, 48), whole(40, 48), whole(40), transB=1, alpha=2.0)
    product("Conv", whole(1, 3, 9, 10), whole(18, 3, 3, 3), whole(18), strides=[2, 1], pads=[1] * 4)
    product("Conv", whole(1, 17, 5, 5), whole(17, 1, 3, 3), group=17, pads=[1] * 4)
    net.outputs.append(net.op("MatMul", rounded(whole(2, 7, 13)), rounded(whole(2, 13, 19))))
    net.finished()
    return net
