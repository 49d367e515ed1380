"""A model's inputs and outputs, as the request wants them: cast, and preprocessed."""

import json
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import helper

from opforge.errors import InputError, invalid, nearest
from opforge.plugin import Format
from opforge.specs import ConvertOptions, Preprocess
from workers.converters.model import Model, element_type, rename
from workers.converters.source import Dims, SourceTensor

# From each layout to the other.
TRANSPOSES = {"NHWC": (0, 3, 1, 2), "NCHW": (0, 2, 3, 1)}
IMAGE_CHANNELS = (1, 3, 4)
# The model's own side of a port that the request changes.
INNER = "{}#model"


def with_ports(source: Model, options: ConvertOptions, kind: Format) -> Model:
    """The source itself, if the request changes no port. The added nodes mean the same in every opset."""
    entry, ports = _Entry(), dict(source.inputs)
    for position, asked in enumerate(options.inputs):
        tensor, field = source.inputs[asked.name], f"options.inputs[{position}].preprocess"
        if asked.preprocess:
            steps = asked.preprocess.model_copy(update={"dtype": asked.preprocess.dtype or asked.dtype})
            ports[asked.name] = entry.preprocess(asked.name, tensor, steps, kind, field)
        elif asked.dtype not in (None, tensor.dtype):
            ports[asked.name] = replace(tensor, dtype=asked.dtype)
            entry.add(asked.name, "Cast", to=element_type(tensor.dtype or ""))
    casts = _output_casts(source, options)
    if not entry.nodes and not casts:
        return source

    outputs = [f"{name}_output" if name in ports and name in (*casts, *entry.ends) else name for name in source.outputs]
    inner = {name: INNER.format(name) for name in casts if name not in ports} | entry.ends
    nodes, tensors = deepcopy(source.nodes), {inner.get(name, name): each for name, each in source.tensors.items()}
    rename(nodes, inner)
    for name, output in zip(source.outputs, outputs, strict=True):
        if name in casts or name in inner:
            stated = source.tensors.get(name, source.inputs.get(name, SourceTensor()))
            tensors[output] = replace(stated, dtype=casts.get(name, stated.dtype))
            to = element_type(tensors[output].dtype or "")
            nodes.append(helper.make_node("Cast", [inner.get(name, name)], [output], f"{name}/output_dtype", to=to))
    own_ops = {
        inner.get(name, name): replace(own, inputs=tuple(inner.get(each, each) for each in own.inputs))
        for name, own in source.own_ops.items()
    }
    weights = {inner.get(name, name): array for name, array in source.weights.items()} | entry.weights
    return replace(
        source,
        inputs=ports,
        nodes=entry.nodes + nodes,
        outputs=outputs,
        weights=weights,
        tensors=tensors,
        own_ops=own_ops,
    )


def _output_casts(model: Model, options: ConvertOptions) -> dict[str, str]:
    asked = options.output_dtype or {}
    casts = dict.fromkeys(model.outputs, asked) if isinstance(asked, str) else asked
    if unknown := sorted(casts.keys() - set(model.outputs)):
        guesses = ", ".join(nearest(unknown[0], model.outputs) or model.outputs[:5])
        problem = f'there is no output "{unknown[0][:100]}"; did you mean {guesses}?'
        raise invalid("unknown_tensor", "options.output_dtype", problem)
    return {name: dtype for name, dtype in casts.items() if dtype != model.tensors.get(name, SourceTensor()).dtype}


class _Entry:
    """The nodes between the artifact's inputs and the model's."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.weights: dict[str, np.ndarray] = {}
        # Where each input's chain of nodes ends.
        self.ends: dict[str, str] = {}

    def add(self, name: str, op_type: str, *constants: np.ndarray, **attrs: Any) -> None:
        output = f"{name}/preprocess#{len(self.nodes)}"
        operands = {f"{output}/{position}": array for position, array in enumerate(constants)}
        self.nodes.append(helper.make_node(op_type, [self.ends.get(name, name), *operands], [output], output, **attrs))
        self.weights |= operands
        self.ends[name] = output

    def preprocess(self, name: str, tensor: SourceTensor, steps: Preprocess, kind: Format, field: str) -> SourceTensor:
        """The artifact's input."""
        shape, own_dtype = tensor.shape or (), tensor.dtype or "float32"
        normalises = bool(steps.mean or steps.std)
        quantises = tensor.scale is not None and (normalises or steps.dtype not in (None, own_dtype))
        working = "float32" if quantises or (normalises and own_dtype == "float16") else own_dtype
        if normalises and not working.startswith("float"):
            raise invalid("bad_dtype", field, f'input "{name}" is {own_dtype}; leave out "mean" and "std"')
        axis = _channel_axis(name, shape, steps, kind, field)
        port = replace(tensor, dtype=steps.dtype or ("float32" if quantises else own_dtype))

        if port.dtype != working:
            self.add(name, "Cast", to=element_type(working))
        if steps.layout not in (None, "NCHW" if axis == 1 else "NHWC"):
            order = TRANSPOSES[steps.layout or ""]
            self.add(name, "Transpose", perm=order)
            port = replace(port, shape=tuple(shape[order.index(at)] for at in range(4)), symbols=())
        if steps.reverse_channels:
            self.add(
                name, "Gather", np.arange(shape[axis] or len(steps.mean or steps.std or ()))[::-1].copy(), axis=axis
            )
        for op_type, numbers in (("Sub", steps.mean), ("Div", steps.std)):
            if numbers:
                sizes = [len(numbers), *[1] * (len(shape) - axis - 1)] if len(numbers) > 1 else []
                self.add(name, op_type, np.array(numbers, working).reshape(sizes))
        if quantises:
            self.add(name, "QuantizeLinear", np.array(tensor.scale, working), np.array(tensor.zero_point, own_dtype))
            return replace(port, scale=None, zero_point=None)
        if working != own_dtype:
            self.add(name, "Cast", to=element_type(own_dtype))
        return port


def _channel_axis(name: str, shape: Dims, steps: Preprocess, kind: Format, field: str) -> int:
    """The axis whose size fits a count of channels. Where both or neither do, the format's custom decides."""
    counts = {len(numbers) for numbers in (steps.mean, steps.std) if numbers} - {1}
    if not (counts or steps.layout or steps.reverse_channels):
        return 0
    described = f'input "{name}" has the shape {json.dumps(shape)}'
    if not shape or (steps.layout and len(shape) != 4):
        raise invalid("bad_shape", field, f"{described}, and an image has four dimensions; give its shape")
    first, last = 1 if len(shape) > 3 else 0, len(shape) - 1
    axes = (last, first) if kind.channels_last or len(shape) == 2 else (first, last)
    axis = next((each for each in axes if shape[each] in (counts or IMAGE_CHANNELS)), axes[0])
    if len(counts) > 1 or (counts and shape[axis] not in (None, *counts)):
        raise invalid("bad_shape", field, f'{described}; give "mean" and "std" one value, or one for each channel')
    if steps.reverse_channels and shape[axis] is None and not counts:
        raise invalid("open_shape", field, f"{described}, with open channels; give its shape")
    return axis


def open_shape(name: str, tensor: SourceTensor) -> InputError:
    sizes = tensor.shape or ()
    guess = [size or (1 if axis == 0 else 224) for axis, size in enumerate(sizes)] or [1, 3, 224, 224]
    fault = f"the open dimension {sizes.index(None)}" if sizes else "no shape"
    example = json.dumps([{"name": name, "shape": guess}])
    problem = f'input "{name}" has {fault}; give its shape, for example "inputs": {example}'
    return invalid("open_shape", "options.inputs", problem)


def require_static_inputs(model: Model) -> None:
    for name, tensor in model.inputs.items():
        if tensor.shape is None or None in tensor.shape:
            raise open_shape(name, tensor)
