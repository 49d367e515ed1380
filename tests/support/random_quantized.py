"""Small random quantised graphs, several to a model, whose results are exact."""

import math
from contextlib import suppress

import ml_dtypes
import numpy as np
import onnx
from onnx import helper
from onnxruntime.capi import onnxruntime_pybind11_state as failures

from tests.support.building import run_onnxruntime
from tests.support.quantized import Quantized

BYTES = ("int8", "uint8")
# With no more terms, float32 holds any sum of products of bytes.
MAX_TERMS = 250
MAX_ELEMENTS = 1 << 21


class Unsuitable(Exception):
    """The step does not fit the tensor, and another is drawn."""


class RandomGraphs(Quantized):
    """ONNX Runtime runs each node as it is added, so that the next can be fitted to its shape and range."""

    def __init__(self, seed, graphs, opset=21, large=False):
        super().__init__()
        self._random, self.opset, self.large = np.random.default_rng(seed), opset, large
        self.model.opset_import[0].version, self.model.ir_version = opset, 10
        self.values, self.grids, self.by_graph = {}, {}, []
        while len(self.by_graph) < graphs:
            first = len(self.outputs)
            with suppress(Unsuitable):
                self.pick(*[self.chain] * 4, self.integer_conv, self.integer_matmul, self.small_weights)()
            if self.outputs[first:]:
                self.by_graph.append(self.outputs[first:])

    def model_of(self, outputs):
        """With only what these need, and its inputs."""
        graph, live, nodes = self.model.graph, set(outputs), []
        for node in reversed(graph.node):
            if not live.isdisjoint(node.output):
                live.update(node.input)
                nodes.insert(0, node)
        inputs, constants = ([each for each in some if each.name in live] for some in (graph.input, graph.initializer))
        ports = list(map(helper.make_empty_tensor_value_info, outputs))
        return self._model(nodes, inputs, ports, constants), [self.values[each.name] for each in inputs]

    def differing(self, outputs, results):
        """The sign of a zero is not compared."""
        pairs = ((name, got, self.values[name]) for name, got in zip(outputs, results, strict=True))
        return [name for name, got, want in pairs if got.dtype != want.dtype or not np.array_equal(got, want)]

    def _model(self, nodes, *parts):
        graph = helper.make_graph(nodes, "net", *parts)
        return helper.make_model(graph, opset_imports=self.model.opset_import, ir_version=10)

    def pick(self, *choices):
        return choices[self._random.integers(len(choices))]

    def chance(self, probability):
        return self._random.random() < probability

    def between(self, least, most):
        return int(self._random.integers(least, most + 1))

    def width(self):
        return self.pick(1, 1, 2, 3, 4, 5, 7, 8, 15, 16, 17, 24, 32, 33, 48, 64, 70)

    def given(self, array):
        self.values[name := super().given(np.asarray(array))] = np.asarray(array)
        return name

    def constant(self, values):
        self.values[name := super().constant(np.asarray(values))] = np.asarray(values)
        return name

    def operand(self, array):
        return (self.given if self.chance(0.15) else self.constant)(array)

    def results(self, op_type, *inputs, count=1, **attrs):
        """Of arrays, with None for an input that is left out."""
        arrays = {f"x{n}": each for n, each in enumerate(inputs) if each is not None}
        names, outputs = [f"x{n}" * (f"x{n}" in arrays) for n in range(len(inputs))], [f"y{n}" for n in range(count)]
        constants = [onnx.numpy_helper.from_array(each, name) for name, each in arrays.items()]
        ports = list(map(helper.make_empty_tensor_value_info, outputs))
        try:
            return run_onnxruntime(
                self._model([helper.make_node(op_type, names, outputs, **attrs)], [], ports, constants)
            )
        except (failures.Fail, failures.InvalidArgument, failures.InvalidGraph, failures.NotImplemented) as error:
            raise Unsuitable from error

    def ops(self, op_type, *inputs, count=1, gives=None, **attrs):
        values = gives or self.results(op_type, *map(self.values.get, inputs), count=count, **attrs)
        if values[0].size > MAX_ELEMENTS:
            raise Unsuitable
        first = super().op(op_type, *inputs, **attrs)
        names = [first, *(f"{first}_{n}" for n in range(1, count))]
        self.model.graph.node[-1].output.extend(names[1:])
        self.values.update(zip(names, map(np.asarray, values), strict=True))
        return names

    def op(self, op_type, *inputs, **attrs):
        return self.ops(op_type, *inputs, **attrs)[0]

    def with_list(self, op_type, x, since, **lists):
        """Lists that were attributes before this opset."""
        if self.opset < since:
            return self.op(op_type, x, **lists)
        return self.op(op_type, x, *(self.constant(np.array(each, "int64")) for each in lists.values()))

    def any_grid(self, x):
        largest = float(np.abs(self.values[x]).max(initial=0)) or 1
        dtype = self.pick(*BYTES * 8, *("int16", "uint16") * (self.opset >= 21))
        scale = np.float32(2.0 ** (math.ceil(math.log2(largest)) - self.between(6, 9)))
        if self.chance(0.1):
            return (self.constant(scale),)
        low = int(np.iinfo(dtype).min) if dtype in BYTES else 0
        return self.grid(scale, low + self.pick(0, 128, 128, self.between(0, 255), self.between(100, 150)), dtype)

    def on_grid(self, x, grid=None):
        grid = grid or self.any_grid(x)
        integers = self.op("QuantizeLinear", x, *grid)
        self.grids[y := self.op("DequantizeLinear", integers, *grid)] = grid
        if self.chance(0.08):
            self.outputs.append(self.pick(x, integers, y))
        return y

    def activations(self, shape):
        if self.chance(0.5):
            return self.on_grid(self.input(shape, "float32"))
        grid = self.grid(2**-5, self.drawn((), dtype := self.pick(*BYTES)), dtype)[: self.pick(1, 2, 2, 2)]
        self.grids[x := self.op("DequantizeLinear", self.input(shape, dtype), *grid)] = grid
        return x

    def weights(self, shape, axis):
        """Scales vary along this axis, or another, or none."""
        form, shape = self.pick("plain", "plain", "plain", "transposed", "reshaped", "floats"), list(shape)
        axis = self.pick(axis, axis, axis, axis, self.between(0, len(shape) - 1)) % len(shape)
        if form == "transposed":
            order = self._random.permutation(len(shape))
            shape, axis = [shape[n] for n in order], order.tolist().index(axis)
        whole = shape
        if form == "reshaped" and all(shape):
            shape, axis = (
                ([shape[0], math.prod(shape[1:])], 0) if axis == 0 else ([math.prod(shape[:-1]), shape[-1]], 1)
            )
        dtype, attrs = self.pick("int8", "int8", "uint8"), {"axis": self.pick(axis, axis - len(shape))}
        count = self.pick((), (shape[axis],)) if self.opset >= 13 else ()
        zeros = self.pick(np.zeros(count, dtype), np.full(count, 127, dtype), self.drawn(count, dtype))
        grid = self.grid(2.0 ** self._random.integers(-8, -6, count), zeros, dtype)
        attrs = attrs if self.opset >= 13 else {}
        if form == "floats":
            integers = self.op("QuantizeLinear", self.constant(self.drawn(shape, "float32") / 4), *grid, **attrs)
        else:
            integers = self.constant(self.drawn(shape, dtype)) if self.chance(0.93) else self.input(shape, dtype)
        w = self.op("DequantizeLinear", integers, *grid[: self.pick(1, 2, 2, 2)], **attrs)
        if form == "transposed":
            return self.op("Transpose", w, perm=np.argsort(order).tolist())
        return w if shape == whole else self.op("Reshape", w, self.constant(np.array(whole)))

    def any_shape(self):
        if self.large:
            return [self.pick(1, 1, 2), self.pick(3, 16, 24), self.between(60, 130), self.between(60, 130)]
        rank = self.pick(1, 2, 2, 3, 3, 4, 4, 4, 4, 5)
        if rank < 3:
            return [self.pick(*[self.width()] * 30, 0) for _ in range(rank)]
        return [
            self.pick(*[1] * 20, *[2, 3] * 5, 0),
            self.width(),
            *(self.between(1, 24 // rank + 6) for _ in range(rank - 2)),
        ]

    def chain(self):
        x = self.activations(self.any_shape())
        steps = [self.convolved] * (12 if self.large else 5) + [self.multiplied] * 3 + [self.gemm, self.activated] * 2
        steps += [self.joined, self.combined, self.pooled, self.padded, self.resized, self.selected, self.rearranged]
        for _ in range(self.between(2, 5)):
            with suppress(Unsuitable):
                y = self.pick(*steps)(x)
                y = self.activated(y, cheaply=True) if self.chance(0.3) else y
                if self.chance(0.1):
                    self.outputs.append(self.on_grid(y))
                is_moved = np.isin(self.values[y], self.values[x]).all()
                if is_moved and self.chance(0.4):
                    x, self.grids[y] = y, self.grids[x]
                else:
                    x = self.on_grid(y, self.grids[x] if is_moved and self.chance(0.6) else None)
        self.outputs.append(x)
        self.outputs = list(dict.fromkeys(self.outputs))

    def window(self, shape):
        """The shape of filters for this image, and a convolution's attributes."""
        if len(shape) < 3 or not all(shape[1:]):
            raise Unsuitable
        channels, rank = shape[1], len(shape) - 2
        group = self.pick(1, 1, channels, self.pick(*(n for n in range(1, channels + 1) if channels % n == 0)))
        filters = group * (self.width() if group == 1 else self.pick(1, 1, 1, 2, 5))
        sizes = self.pick([1] * rank, [3] * rank, [self.between(1, 5) for _ in range(rank)])
        while channels // group * math.prod(sizes) > MAX_TERMS:
            if max(sizes) == 1:
                raise Unsuitable
            sizes[int(np.argmax(sizes))] -= 1
        attrs = {"group": group} | {
            name: [self.between(1, 3) for _ in sizes] for name in ("strides", "dilations") if self.chance(0.3)
        }
        if self.chance(0.15) and "dilations" not in attrs:
            attrs["auto_pad"] = self.pick("SAME_UPPER", "SAME_LOWER", "VALID")
        elif self.chance(0.7):
            attrs["pads"] = self.pick([n // 2 for n in sizes * 2], [self.between(0, 2) for _ in sizes * 2])
        return [filters, channels // group, *sizes], attrs

    def bias(self, x, shape):
        """Whole steps of the sum."""
        step, integers = self.values[self.grids[x][0]] / np.float32(64), self._random.integers(-9999, 9999, shape)
        if self.chance(0.5):
            return self.op("DequantizeLinear", self.constant(integers.astype("int32")), self.constant(step))
        return self.operand((integers * step).astype("float32"))

    def convolved(self, x):
        shape, attrs = self.window(self.values[x].shape)
        return self.op("Conv", x, self.weights(shape, 0), *[self.bias(x, shape[0])][: self.pick(0, 1, 1)], **attrs)

    def right_shape(self, shape):
        if not shape or shape[-1] > MAX_TERMS:
            raise Unsuitable
        batch = [self.pick(n, 1) if n != 1 else self.pick(1, 2) for n in shape[:-2]]
        batch = self.pick([], [], [], batch, batch[1:], [2, *batch])
        return [shape[-1]] if self.chance(0.1) else [*batch, shape[-1], self.width()]

    def multiplied(self, x):
        shape = self.values[x].shape
        if len(shape) > 1 and shape[-2] <= MAX_TERMS and self.chance(0.15):
            return self.op("MatMul", self.weights([self.width(), shape[-2]], 0), x)
        shape = self.right_shape(shape)
        y = self.op("MatMul", x, self.activations(shape) if self.chance(0.3) else self.weights(shape, -1))
        return self.op("Add", y, self.bias(x, self.values[y].shape[-1:])) if self.chance(0.4) else y

    def gemm(self, x):
        a = self.op("Flatten", x, axis=self.between(0, self.values[x].ndim)) if self.values[x].ndim != 2 else x
        flip_a, flip_b, columns = self.pick(0, 0, 0, 1), self.pick(0, 1), self.width()
        rows, depth = self.values[a].shape[:: 1 - 2 * flip_a]
        if not 0 < depth <= MAX_TERMS:
            raise Unsuitable
        b = self.weights([depth, columns][:: 1 - 2 * flip_b], 1 - flip_b)
        c = [self.bias(x, self.pick((), (columns,), (1, columns), (rows, 1), (rows, columns)))][: self.pick(0, 1, 1)]
        factors = {"alpha": self.pick(1.0, 1.0, 0.5, -2.0), "beta": self.pick(1.0, 1.0, 0.0, -0.5)}
        return self.op("Gemm", a, b, *c, transA=flip_a, transB=flip_b, **factors)

    def activated(self, x, cheaply=False):
        def number(value, rank=0):
            return self.constant(np.full([1] * rank, value, "float32"))

        cheap = [
            lambda: self.op("Relu", x),
            lambda: self.op("Clip", x, self.pick("", number(-1), number(0)), number(self.pick(0.5, 6))),
            lambda: self.op("Max", number(0.25), x),
            lambda: self.op(self.pick("Mul", "Div"), x, number(self.pick(-2, 0.5), self.pick(0, 1, 4))),
        ]
        costly = [
            lambda: self.op(self.pick("Floor", "Neg", "Abs", "Sign", "Identity"), x),
            lambda: self.op("LeakyRelu", x, alpha=0.25),
            lambda: self.op("PRelu", x, number(-0.5, 1)),
            lambda: self.op("Where", self.op("Less", x, number(1)), x, number(-1)),
            lambda: self.op("Mul", x, self.on_grid(self.op("HardSigmoid", x, alpha=0.25))),
            lambda: self.op("Sub", self.op("Floor", x), self.on_grid(x)),
            lambda: self.op("Cast", self.op("Cast", self.op("Sign", x), to=onnx.TensorProto.INT8), to=1),
        ]
        return self.pick(*cheap, *costly * (not cheaply))()

    def any_axis(self, x):
        if not (rank := self.values[x].ndim):
            raise Unsuitable
        return self.between(-rank if self.opset > 10 else 0, rank - 1)

    def joined(self, x):
        axis, pieces = self.any_axis(x), [x]
        for _ in range(self.between(0, 2)):
            shape = list(self.values[x].shape)
            shape[axis] = self.pick(0, 1, 3, 16)
            others = (self.constant(self.drawn(shape, "float32")), self.activations(shape), self.op("Relu", x))
            piece = self.pick(x, *others, self.on_grid(self.input(shape, "float32"), self.grids[x]))
            pieces.insert(self.between(0, len(pieces)), piece)
        return self.op("Concat", *pieces, axis=axis)

    def combined(self, x):
        shape = [self.pick(n, n, 1) for n in self.values[x].shape][self.pick(0, 0, 1) :]
        other = self.pick(
            x, self.activations(shape), self.activations(shape), self.constant(self.drawn(shape, "float32"))
        )
        return self.op(self.pick("Add", "Add", "Sub", "Mul", "Min"), *[x, other][:: self.pick(1, -1)])

    def pooled(self, x):
        rank = self.values[x].ndim - 2
        if rank < 1 or not self.values[x].size:
            raise Unsuitable
        sizes = [self.between(1, min(3, n)) for n in self.values[x].shape[2:]]
        attrs = {"kernel_shape": sizes, "strides": [self.between(1, n) for n in sizes]}
        if self.chance(0.3):
            return self.op("AveragePool", x, **attrs | {"kernel_shape": [min(n, 2) for n in sizes]})
        attrs |= {"pads": [self.between(0, n // 2) for n in sizes * 2], "ceil_mode": self.pick(0, 0, 1)}
        y, *indices = self.ops("MaxPool", x, count=self.pick(1, 1, 2), **attrs)
        self.outputs += indices
        return y

    def padded(self, x):
        shape, mode = self.values[x].shape, self.pick("constant", "constant", "edge", "reflect", "wrap")
        axes = [self.any_axis(x)] if self.opset >= 18 and self.chance(0.4) else range(len(shape))
        if not self.values[x].size or not shape or (mode == "wrap" and self.opset < 19):
            raise Unsuitable
        least = -1 if mode == "constant" else 0
        pads = [min(self.pick(0, 0, self.between(least, 2)), shape[axis] - 1) for axis in [*axes] * 2]
        if self.opset < 11:
            return self.op("Pad", x, pads=pads, mode=mode, value=self.pick(0.0, 0.5))
        fill = self.pick("", self.operand(np.float32(0)), self.operand(np.float32(0.5)))
        some = [self.constant(np.array(axes))] if isinstance(axes, list) else []
        return self.op("Pad", x, self.constant(np.array(pads)), fill, *some, mode=mode)

    def resized(self, x):
        if self.values[x].ndim != 4 or not self.values[x].size:
            raise Unsuitable
        scales = self.constant(np.float32([1, 1, self.pick(1, 2, 4), self.pick(1, 2)]))
        if self.opset < 13:
            return self.op("Resize", x, *[self.constant(np.float32([]))] * (self.opset > 10), scales)
        transform = self.pick("half_pixel", "asymmetric")
        return self.op(
            "Resize",
            x,
            "",
            scales,
            mode=self.pick("nearest", "nearest", "linear"),
            coordinate_transformation_mode=transform,
        )

    def selected(self, x):
        axis, kind = self.any_axis(x), self.pick("Slice", "Split", "Gather")
        if not (extent := self.values[x].shape[axis]):
            raise Unsuitable
        if kind == "Gather":
            indices = self._random.integers(-extent * (self.opset > 10), extent, self.pick((), (3,), (2, 2)))
            return self.op("Gather", x, self.pick(self.given, self.constant)(indices), axis=axis)
        if kind == "Slice":
            step = self.pick(1, 1, 2, -1)
            return self.with_list(
                "Slice", x, 10, starts=[self.between(0, extent)], ends=[step * 999], axes=[axis], steps=[step]
            )
        sizes = [first := self.between(0, extent), extent - first]
        inputs, attrs = ([], {"split": sizes}) if self.opset < 13 else ([self.constant(np.array(sizes))], {})
        y, other = self.ops("Split", x, *inputs, count=2, axis=axis, **attrs)[:: self.pick(1, -1)]
        self.outputs.append(self.on_grid(other, self.grids[x]))
        return y

    def rearranged(self, x):
        shape = self.values[x].shape
        if not shape:
            raise Unsuitable
        return self.pick(
            lambda: self.op("Transpose", x, perm=self._random.permutation(len(shape)).tolist()),
            lambda: self.with_list("Reshape", x, 5, shape=[*shape[: self.between(0, len(shape) - 1)], -1]),
            lambda: self.with_list("Unsqueeze", x, 13, axes=[self.between(0, len(shape))]),
            lambda: self.with_list("Expand", x, 8, shape=[3 if n == 1 else 1 for n in shape]),
            lambda: self.op(self.pick("DepthToSpace", "SpaceToDepth"), x, blocksize=2),
        )()

    def bytes_and_zero_point(self, shape, zero_shape, make):
        """The last is the difference of the two."""
        values = self.drawn(shape, dtype := self.pick(*BYTES))
        zeros = self.pick(np.zeros(zero_shape, dtype), self.drawn(zero_shape, dtype), self.drawn(zero_shape, dtype))
        is_vector = sum(n != 1 for n in zero_shape) == 1 and len(zero_shape) == len(shape) and zeros.size in zero_shape
        return make(values), self.operand(zeros.ravel() if is_vector else zeros), values.astype("int64") - zeros

    def integer_product(self, kind, x, w, sums, spread, **attrs):
        """ONNX Runtime saturates pairs of products on some CPUs, and takes few kinds of zero point."""
        if self.chance(0.5):
            zeros = [each if self.values[each].any() else "" for each in (x[1], w[1])]
            self.outputs.append(self.op(f"{kind}Integer", x[0], w[0], *zeros, gives=[sums.astype("int32")], **attrs))
            return
        if self.values[x[1]].ndim:
            raise Unsuitable
        scales, bias = 2.0 ** self._random.integers(-2, 1, self.values[w[1]].shape), []
        if kind == "Conv" and self.chance(0.6):
            bias = [self.operand(self._random.integers(-9999, 9999, sums.shape[1]).astype("int32"))]
            sums = sums + self.values[bias[0]].reshape(spread)
        zero = self.drawn((), self.pick(*BYTES))
        step, limits = 2.0 ** (int(np.abs(sums).max(initial=1)).bit_length() - 9), np.iinfo(zero.dtype)
        steps = np.rint(sums * (scales.reshape(spread) if scales.ndim else scales) / step)
        y = np.asarray((steps + zero).clip(limits.min, limits.max)).astype(zero.dtype)
        x_scale, w_scale, y_scale = (self.operand(np.float32(each)) for each in (0.5, scales, step / 2))
        operands = x[0], x_scale, x[1], w[0], w_scale, w[1], y_scale, self.operand(zero), *bias
        self.outputs.append(self.op(f"QLinear{kind}", *operands, gives=[y], **attrs))

    def integer_conv(self):
        shape, attrs = self.window(image := self.any_shape())
        x = self.bytes_and_zero_point(image, (), self.given)
        w = self.bytes_and_zero_point(
            shape, self.pick((), (shape[0], *[1] * (len(shape) - 1))) * (shape[0] > 1), self.operand
        )
        (sums,) = self.results("Conv", x[2].astype("float32"), w[2].astype("float32"), **attrs)
        self.integer_product("Conv", x, w, sums.astype("int64"), (-1, *[1] * (len(shape) - 2)), **attrs)

    def integer_matmul(self):
        right = self.right_shape(left := self.any_shape())
        by_row = len(left) == 2 and left[0] > 1 and self.chance(0.4)
        by_column = len(right) == 2 and right[1] > 1 and self.chance(0.5)
        a = self.bytes_and_zero_point(
            left, (left[0], 1) if by_row else (), self.pick(self.given, self.given, self.constant)
        )
        b = self.bytes_and_zero_point(
            right, (1, right[1]) if by_column else (), self.given if a[0][0] == "w" else self.operand
        )
        self.integer_product("MatMul", a, b, np.asarray(a[2] @ b[2]), (-1,))

    def small_weights(self):
        """Blocks and 4 bits, beside float activations."""
        if self.opset < 21:
            raise Unsuitable
        kind, depth, columns = (
            self.pick("MatMul", "Gemm", "Gather", "Conv"),
            self.between(65, 140),
            self.between(64, 99),
        )
        shape = {"Gemm": [columns, depth], "Conv": [columns, depth // 4, 2, self.pick(2, 3)]}.get(
            kind, [depth, columns]
        )
        dtype = self.pick(ml_dtypes.int4, ml_dtypes.uint4, np.int8, np.uint8)
        limits, axis, block = ml_dtypes.iinfo(dtype), self.pick(0, 1), self.pick(0, 1, 3, 16, 32, 256)
        counts = [-(-n // block) if at == axis else n for at, n in enumerate(shape)] if block else [shape[axis]]
        integers, zeros = (
            self._random.integers(limits.min, limits.max + 1, each).astype(dtype) for each in (shape, counts)
        )
        grid = self.grid(2.0 ** self._random.integers(-4, -2, counts), zeros, dtype)[: self.pick(1, 2)]
        w = self.op("DequantizeLinear", self.constant(integers), *grid, axis=axis, block_size=block)
        if kind != "Conv" and self.chance(0.3):
            w = self.op("Transpose", w)
        shape, rows = self.values[w].shape, self.pick(1, 2, 9)
        if kind == "Gather":
            self.outputs.append(
                self.op(kind, w, self.given(self._random.integers(-64, 64, rows)), axis=self.pick(0, 1))
            )
            return
        sizes = {"MatMul": [rows, shape[0]], "Gemm": [rows, shape[1]], "Conv": [1, shape[1], 4, rows + 2]}[kind]
        x = self.given(self._random.integers(-4, 4, sizes).astype("float32"))
        self.outputs.append(self.op(kind, x, w, **{"transB": 1} if kind == "Gemm" else {}))
