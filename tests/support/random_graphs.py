"""Random networks of layers that fuse, change layout, split and join."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.support.building import run_onnxruntime

# They hold for one shape only.
STATIC_LAYERS = ("layer_reshape", "layer_shuffles", "layer_shrink", "layer_huge_constant")


class RandomGraph:
    def __init__(self, seed, layers=9, is_dynamic=False):
        self.random = np.random.default_rng(seed)
        self.nodes, self.weights = [], []
        shape = (self.pick(1, 1, 2), self.pick(1, 3, 8, 16, 20), self.pick(5, 8, 13), self.pick(6, 9, 20))
        self.input = self.random.standard_normal(shape).astype("float32")
        self.shapes = {"x": shape}
        kinds = [name for name in dir(self) if name.startswith("layer_")] + ["layer_conv", "layer_binary"]
        kinds = [kind for kind in kinds if not (is_dynamic and kind in STATIC_LAYERS)]
        while len(self.shapes) <= layers:
            source = self.pick(*list(self.shapes)[-3:])
            made = getattr(self, self.pick(*kinds))(source, self.shapes[source])
            self.shapes[made] = run_onnxruntime(self.model([made]), self.input)[0].shape
        read = {name for node in self.nodes for name in node.input}
        self.outputs = [name for name in self.shapes if name not in read or self.random.random() < 0.1]

    def model(self, outputs):
        port = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, self.input.shape)
        graph = helper.make_graph(
            self.nodes, "random", [port], list(map(helper.make_empty_tensor_value_info, outputs)), self.weights
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 22)], ir_version=10)

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def constant(self, value):
        self.weights.append(numpy_helper.from_array(np.asarray(value), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def weight(self, *shape):
        return self.constant((self.random.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))).astype("float32"))

    def node(self, op_type, *inputs, **attrs):
        self.nodes.append(helper.make_node(op_type, inputs, [f"t{len(self.nodes)}"], **attrs))
        return self.nodes[-1].output[0]

    def layer_conv(self, x, shape):
        group = self.pick(1, 1, shape[1], 2 if shape[1] % 2 == 0 else 1)
        filters = group * (self.pick(1, 1, 2) if group > 2 else self.pick(1, 5, 16, 35))
        size, dilation = self.pick((1, 1), (3, 3), (3, 1), (2, 5)), self.pick(1, 1, 2)
        reach = [(n - 1) * dilation for n in size]
        weights = self.weight(filters, shape[1] // group, *size)
        pads = [n // 2 for n in reach] + [n - n // 2 for n in reach]
        strides = [self.pick(1, 1, 2), self.pick(1, 1, 2)]
        return self.node(
            "Conv", x, weights, self.weight(filters), group=group, pads=pads, strides=strides, dilations=[dilation] * 2
        )

    def layer_conv_transpose(self, x, shape):
        size = self.pick(2, 3)
        weights = self.weight(shape[1], self.pick(1, 6), size, size)
        return self.node("ConvTranspose", x, weights, strides=[self.pick(1, 2), 2], pads=[0, size - 2, 0, size - 2])

    def layer_pool(self, x, shape):
        op_type, stride = self.pick("MaxPool", "AveragePool"), self.pick(1, 2)
        return self.node(
            op_type, x, kernel_shape=[3, 2], pads=[1, 0, 1, 1], strides=[stride] * 2, ceil_mode=self.pick(0, 1)
        )

    def layer_activation(self, x, shape):
        return self.node(self.pick("Relu", "Tanh", "HardSwish", "LeakyRelu", "Erf", "Neg", "Identity"), x)

    def layer_binary(self, x, shape):
        fitting = [
            name for name, other in self.shapes.items() if all(m in (1, n) for m, n in zip(other, shape, strict=True))
        ]
        other = self.pick(*fitting, self.weight(shape[1], 1, 1))
        return self.node(self.pick("Add", "Mul", "Max", "Sub"), x, other)

    def layer_concat(self, x, shape):
        axis = self.pick(1, 1, 2, 3)
        fitting = [
            name
            for name, other in self.shapes.items()
            if np.array_equal(np.delete(other, axis), np.delete(shape, axis))
        ]
        return self.node("Concat", self.pick(*fitting), x, axis=axis)

    def layer_reduce(self, x, shape):
        return self.node(
            self.pick("ReduceMean", "ReduceMax", "ReduceL1"), x, self.constant(self.pick([2, 3], [1], [3], [1, 2]))
        )

    def layer_softmax(self, x, shape):
        return self.node("Softmax", x, axis=self.pick(1, 3))

    def layer_transpose(self, x, shape):
        return self.node("Transpose", x, perm=[0, *(1 + self.random.permutation(3)).tolist()])

    def layer_reshape(self, x, shape):
        return self.node("Reshape", x, self.constant([shape[0], *self.random.permutation(shape[1:])]))

    def layer_shuffles(self, x, shape):
        for _ in range(self.pick(2, 12, 30)):
            x = self.layer_transpose(self.layer_reshape(x, shape), shape)
        return x

    def layer_variadic(self, x, shape):
        operands = [x, self.node("Tanh", x), *(name for name, other in self.shapes.items() if other == shape)]
        chosen = [self.pick(*operands) for _ in range(self.pick(3, 17, 260))]
        return self.node(self.pick("Sum", "Mean", "Max", "Min"), *chosen)

    def layer_long_chain(self, x, shape):
        for _ in range(self.pick(30, 70)):
            x = self.node(self.pick("Add", "Sub", "Max"), x, self.weight(shape[1], 1, 1))
        return x

    def layer_shrink(self, x, shape):
        scales = self.constant(np.array([1, 1, 1, self.pick(16, 64)], "float32"))
        wide, sizes = self.node("Resize", x, "", scales), self.constant([*shape[:3], self.pick(2, 5)])
        return self.node("Resize", wide, "", "", sizes, mode=self.pick("linear", "cubic"), antialias=1)

    def layer_huge_constant(self, x, shape):
        size = self.constant([2**19 // shape[3] + 1, shape[3]])
        huge = self.pick(self.node("ConstantOfShape", size), self.node("Expand", self.weight(1, shape[3]), size))
        return self.node("Add", x, self.node("ReduceMax", huge, self.constant([0])))

    def layer_slice(self, x, shape):
        axis, step = self.pick(1, 2, 3), self.pick(1, 2, -1, -3)
        bounds = (shape[axis] // 3, 999) if step > 0 else (-1, -999)
        return self.node("Slice", x, *(self.constant([n]) for n in (*bounds, axis, step)))

    def layer_pad(self, x, shape):
        return self.node("Pad", x, self.constant([0, 0, 1, 2, 0, 0, 0, 1]), mode=self.pick("constant", "edge"))

    def layer_resize(self, x, shape):
        scales = self.constant(np.array([1, 1, self.pick(1, 2, 1.5), 2], "float32"))
        return self.node(
            "Resize",
            x,
            "",
            scales,
            mode=self.pick("nearest", "linear"),
            coordinate_transformation_mode="asymmetric",
            nearest_mode="floor",
        )

    def layer_matmul(self, x, shape):
        right = self.pick(self.weight(shape[3], self.pick(1, 7, 40)), None) or self.node(
            "Transpose", x, perm=[0, 1, 3, 2]
        )
        return self.node("MatMul", x, right)

    def layer_gather(self, x, shape):
        axis = self.pick(1, 3)
        return self.node("Gather", x, self.constant(self.random.integers(-shape[axis], shape[axis], 5)), axis=axis)

    def layer_cumsum(self, x, shape):
        return self.node("CumSum", x, self.constant(self.pick(1, 3)))
