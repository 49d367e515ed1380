"""A model's inputs and outputs, as the request wants them: cast, and preprocessed."""

import json
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from onnx import helper

from opforge.dtypes import DType
from opforge.errors import InputError, invalid, nearest
from opforge.plugin import FLOATS, Format
from opforge.specs import ConvertOptions, Preprocess
from workers.graph.frames import Frame
from workers.graph.model import Model, element_type, rename
from workers.graph.open_shapes import OpenShapes
from workers.graph.quantized_ports import state_scales
from workers.graph.types import Dims, TensorType

# From each layout to the other.
TRANSPOSES = {"NHWC": (0, 3, 1, 2), "NCHW": (0, 2, 3, 1)}
IMAGE_CHANNELS = (1, 3, 4)
# The model's own side of a port that the request changes.
INNER = "{}#model"


def with_ports(source: Model, options: ConvertOptions, kind: Format) -> Model:
    """The source itself, if the request changes no port. The added nodes mean the same in every opset."""
    irregular = state_scales(source)
    entry, ports = _Entry(irregular), dict(source.inputs)
    for position, asked in enumerate(options.inputs):
        if asked.value is not None:
            continue
        tensor, field = source.inputs[asked.name], f"options.inputs[{position}]"
        if asked.preprocess:
            steps = asked.preprocess.model_copy(update={"dtype": asked.preprocess.dtype or asked.dtype})
            ports[asked.name] = entry.preprocess(asked.name, tensor, steps, kind, f"{field}.preprocess")
        elif asked.dtype and asked.dtype != tensor.dtype:
            ports[asked.name] = entry.cast(asked.name, tensor, asked.dtype, f"{field}.dtype")
    casts = _output_casts(source, options)
    if not entry.nodes and not casts:
        return source

    outputs = [f"{name}_output" if name in ports and name in (*casts, *entry.ends) else name for name in source.outputs]
    inner = {name: INNER.format(name) for name in casts if name not in ports} | entry.ends
    nodes, tensors = deepcopy(source.nodes), {inner.get(name, name): each for name, each in source.tensors.items()}
    rename(nodes, inner)
    exits = _Exit(irregular)
    for name, output in zip(source.outputs, outputs, strict=True):
        if name in casts or name in inner:
            stated = source.tensors.get(name, source.inputs.get(name, TensorType()))
            exits.ends[name] = inner.get(name, name)
            tensors[output] = exits.cast(name, stated, casts.get(name, stated.dtype or ""), "options.output_dtype")
            exits.nodes[-1].output[:] = [output]
    own_ops = {
        inner.get(name, name): replace(own, inputs=tuple(inner.get(each, each) for each in own.inputs))
        for name, own in source.own_ops.items()
    }
    weights = {inner.get(name, name): array for name, array in source.weights.items()} | entry.weights | exits.weights
    return replace(
        source,
        inputs=ports,
        nodes=entry.nodes + nodes + exits.nodes,
        outputs=outputs,
        weights=weights,
        tensors=tensors,
        own_ops=own_ops,
    )


def _output_casts(model: Model, options: ConvertOptions) -> dict[str, str]:
    asked = options.output_dtype or {}
    casts = dict.fromkeys(model.given_outputs, asked) if isinstance(asked, str) else asked
    if unknown := sorted(casts.keys() - set(model.given_outputs)):
        guesses = ", ".join(nearest(unknown[0], model.outputs) or model.outputs[:5])
        problem = f'there is no output "{unknown[0][:100]}"; did you mean {guesses}?'
        raise invalid("unknown_tensor", "options.output_dtype", problem)
    return {name: dtype for name, dtype in casts.items() if dtype != model.tensors.get(name, TensorType()).dtype}


class _Edge:
    """The nodes between the artifact's ports and the model's, on one side."""

    label: str

    def __init__(self, irregular: set[str]) -> None:
        # The quantised ports that have no single, fixed scale.
        self.irregular = irregular
        self.nodes: list[Any] = []
        self.weights: dict[str, np.ndarray] = {}
        # Where each port's chain of nodes ends.
        self.ends: dict[str, str] = {}

    def add(self, name: str, op_type: str, *constants: np.ndarray, **attrs: Any) -> None:
        self.ends[name] = self.node(name, op_type, self.ends.get(name, name), *constants, **attrs)

    def node(self, name: str, op_type: str, *operands: str | np.ndarray, **attrs: Any) -> str:
        """Its result's name."""
        output = f"{name}/{self.label}#{len(self.nodes)}"
        names = [each if isinstance(each, str) else f"{output}/{at}" for at, each in enumerate(operands)]
        self.nodes.append(helper.make_node(op_type, names, [output], output, **attrs))
        self.weights |= {own: x for own, x in zip(names, operands, strict=True) if not isinstance(x, str)}
        return output

    def require_one_scale(self, name: str, field: str) -> None:
        if name in self.irregular:
            problem = f'"{name}" is quantised with several scales, or one that the model computes'
            raise invalid("bad_dtype", field, f"{problem}; keep its dtype, or cut at a tensor of floats")


class _Exit(_Edge):
    label = "output_dtype"

    def cast(self, name: str, tensor: TensorType, dtype: str, field: str) -> TensorType:
        """The artifact's output."""
        if dtype != tensor.dtype:
            self.require_one_scale(name, field)
        port = replace(tensor, dtype=dtype)
        if tensor.scale is not None and dtype in FLOATS:
            working = np.result_type(dtype, "float32").name
            self.add(name, "Cast", to=element_type(working))
            self.add(name, "Sub", np.array(tensor.zero_point, working))
            self.add(name, "Mul", np.array(tensor.scale, working))
            port = replace(port, scale=None, zero_point=None)
        elif tensor.scale is not None and not np.can_cast(tensor.dtype or "uint8", dtype):
            shift = _sign_shift(name, tensor, dtype, field)
            self.add(name, "Cast", to=element_type("int32"))
            self.add(name, "Add", np.array(shift, "int32"))
            port = replace(port, zero_point=(tensor.zero_point or 0) + shift)
        self.add(name, "Cast", to=element_type(dtype))
        return port


class _Entry(_Edge):
    label = "preprocess"

    def cast(self, name: str, tensor: TensorType, dtype: str, field: str) -> TensorType:
        """The artifact's input."""
        self.require_one_scale(name, field)
        port = replace(tensor, dtype=dtype)
        if tensor.scale is None:
            self.add(name, "Cast", to=element_type(tensor.dtype or ""))
            return port
        if dtype != "float32":
            self.add(name, "Cast", to=element_type("float32"))
        if dtype in FLOATS:
            self._quantize(name, tensor, field)
            return replace(port, scale=None, zero_point=None)
        shift = 0 if np.can_cast(tensor.dtype or "", dtype) else _sign_shift(name, tensor, dtype, field)
        # A wider integer saturates, as a real value does.
        self._quantize(name, replace(tensor, scale=1, zero_point=-shift), field)
        return replace(port, zero_point=(tensor.zero_point or 0) + shift)

    def preprocess(self, name: str, tensor: TensorType, steps: Preprocess, kind: Format, field: str) -> TensorType:
        """The artifact's input."""
        shape, own_dtype = tensor.shape or (), tensor.dtype or "float32"
        normalises = bool(steps.mean or steps.std or steps.is_of_frames)
        takes_real_values = normalises or steps.dtype not in (None, own_dtype)
        if takes_real_values:
            self.require_one_scale(name, field)
        quantises = tensor.scale is not None and takes_real_values
        working = "float32" if quantises or (normalises and own_dtype in ("float16", "bfloat16")) else own_dtype
        working = "float32" if steps.is_of_frames else working
        if (steps.mean or steps.std) and not (quantises or DType(own_dtype).is_float):
            raise invalid("bad_dtype", field, f'input "{name}" is {own_dtype}; leave out "mean" and "std"')
        axis = _channel_axis(name, shape, steps, kind, field)
        port = replace(tensor, dtype=steps.dtype or ("float32" if quantises else own_dtype))
        frame = Frame(partial(self.node, name), steps, shape, axis, field) if steps.is_of_frames else None

        if frame:
            dtype = "uint8" if steps.pixel_format else port.dtype
            port = replace(port, dtype=dtype, symbols=()).with_shape(frame.port_shape(tensor.named_shape))
        elif port.dtype != working:
            self.add(name, "Cast", to=element_type(working))
        if steps.layout not in (None, "NCHW" if axis == 1 else "NHWC"):
            order = TRANSPOSES[steps.layout or ""]
            self.add(name, "Transpose", perm=order)
            port = replace(port, symbols=()).with_shape([port.named_shape[order.index(at)] for at in range(4)])
        if frame:
            self.ends[name] = frame.pixels(self.ends.get(name, name), port.dtype or "")
        if steps.reverse_channels:
            self.add(
                name, "Gather", np.arange(shape[axis] or len(steps.mean or steps.std or ()))[::-1].copy(), axis=axis
            )
        if frame:
            self.ends[name] = frame.padded(self.ends[name])
        if frame and not (quantises or DType(own_dtype).is_float):
            # The cast truncates.
            self.add(name, "Add", np.array(0.5, working))
        for op_type, numbers in (("Sub", steps.mean), ("Div", steps.std)):
            if numbers:
                sizes = [len(numbers), *[1] * (len(shape) - axis - 1)] if len(numbers) > 1 else []
                self.add(name, op_type, np.array(numbers, working).reshape(sizes))
        if quantises:
            self._quantize(name, tensor, field)
            return replace(port, scale=None, zero_point=None)
        if working != own_dtype:
            self.add(name, "Cast", to=element_type(own_dtype))
        return port

    def _quantize(self, name: str, tensor: TensorType, field: str) -> None:
        if tensor.dtype not in ("int8", "uint8", "int16", "uint16"):
            problem = f'"{name}" is quantised to {tensor.dtype}; keep its dtype, or cut at a tensor of floats'
            raise invalid("bad_dtype", field, problem)
        self.add(name, "QuantizeLinear", np.array(tensor.scale, "float32"), np.array(tensor.zero_point, tensor.dtype))


def _sign_shift(name: str, tensor: TensorType, dtype: str, field: str) -> int:
    """What moves a quantised port's integers into the range of the dtype of their width and the other sign."""
    own = tensor.dtype or "uint8"
    if dtype.removeprefix("u") != own.removeprefix("u") or DType(own).itemsize > 2:
        problem = f'"{name}" is quantised to {own}, whose values {dtype} cannot hold; ask for float32, or keep {own}'
        raise invalid("bad_dtype", field, problem)
    return int(np.iinfo(dtype).min) - int(np.iinfo(own).min)


def _channel_axis(name: str, shape: Dims, steps: Preprocess, kind: Format, field: str) -> int:
    """The axis whose size fits a count of channels. Where both or neither do, the format's custom decides."""
    counts = {len(numbers) for numbers in (steps.mean, steps.std) if numbers} - {1}
    if not (counts or steps.layout or steps.reverse_channels or steps.is_of_frames):
        return 0
    described = f'input "{name}" has the shape {json.dumps(shape)}'
    if not shape or ((steps.layout or steps.is_of_frames) and len(shape) != 4):
        raise invalid("bad_shape", field, f"{described}, and an image has four dimensions; give its shape")
    first, last = 1 if len(shape) > 3 else 0, len(shape) - 1
    axes = (last, first) if kind.channels_last or len(shape) == 2 else (first, last)
    axis = next((each for each in axes if shape[each] in (counts or IMAGE_CHANNELS)), axes[0])
    if len(counts) > 1 or (counts and shape[axis] not in (None, *counts)):
        raise invalid("bad_shape", field, f'{described}; give "mean" and "std" one value, or one for each channel')
    if steps.reverse_channels and shape[axis] is None and not counts:
        raise invalid("open_shape", field, f"{described}, with open channels; give its shape")
    return axis


def open_shape(name: str, tensor: TensorType) -> InputError:
    return OpenShapes({name: tensor})


def unbounded_inputs(model: Model) -> dict[str, TensorType]:
    ranged = {each.name for each in model.dims}
    return {
        name: tensor
        for name, tensor in model.inputs.items()
        if tensor.shape is None or not all(isinstance(size, int) or size in ranged for size in tensor.named_shape)
    }


def is_bounded(model: Model) -> bool:
    return not unbounded_inputs(model)


def require_bounded_inputs(model: Model) -> None:
    if inputs := unbounded_inputs(model):
        raise OpenShapes(inputs, model.channels_last, dims=model.dims)
