"""A model as ONNX's own libraries take it. Large weights stay out of the messages, and go straight to the file."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from opforge.dtypes import DType
from ops.paging import write_array
from workers.graph.model import Model, described, element_type, value_info
from workers.graph.types import TensorType

WEIGHTS_FILE = "model.onnx.data"
# Shape inference reads only the weights that are inside the message.
MAX_SMALL_WEIGHT = 1024
WEIGHT_ALIGNMENT = 64


def skeleton(model: Model) -> onnx.ModelProto:
    """Its large weights are places in WEIGHTS_FILE."""
    proto, offset = _without_large_weights(model), 0
    for name, array in _large_weights(model).items():
        tensor = _header(name, array)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        for key, value in {"location": WEIGHTS_FILE, "offset": offset, "length": _size(array)}.items():
            tensor.external_data.add(key=key, value=str(value))
        proto.graph.initializer.append(tensor)
        offset += _size(array) + -_size(array) % WEIGHT_ALIGNMENT
    return proto


def annotated(model: Model) -> onnx.GraphProto:
    """A copy of the graph, with the types that follow from its inputs."""
    proto = skeleton(replace(model, outputs=[]))
    try:
        return onnx.shape_inference.infer_shapes(proto, data_prop=True).graph
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError):
        # A malformed node, which is named when the nodes are tried one by one.
        return proto.graph


def types_in(graph: onnx.GraphProto) -> dict[str, TensorType]:
    return {port.name: described(port.type) for port in (*graph.output, *graph.input, *graph.value_info)}


def save_apart(model: Model, folder: Path) -> Path:
    """With its large weights in a file of their own, which runtimes map instead of reading."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.onnx").write_bytes(skeleton(model).SerializeToString())
    with (folder / WEIGHTS_FILE).open("wb") as file:
        for array in _large_weights(model).values():
            write_array(file, _stored(array))
            file.write(bytes(-_size(array) % WEIGHT_ALIGNMENT))
    return folder / "model.onnx"


def save_whole(model: Model, folder: Path) -> Path:
    """In one file. Protobuf's own writer would hold three more copies of the weights."""
    proto = _without_large_weights(model)
    graph = proto.graph.SerializeToString()
    proto.ClearField("graph")
    weights = []
    for name, array in _large_weights(model).items():
        head = _header(name, array).SerializeToString() + field_head(
            onnx.TensorProto.RAW_DATA_FIELD_NUMBER, _size(array)
        )
        weights.append((field_head(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, len(head) + _size(array)) + head, array))
    size = len(graph) + sum(len(head) + _size(array) for head, array in weights)
    with (folder / "model.onnx").open("wb") as file:
        file.write(proto.SerializeToString() + field_head(onnx.ModelProto.GRAPH_FIELD_NUMBER, size) + graph)
        for head, array in weights:
            file.write(head)
            write_array(file, _stored(array))
    return folder / "model.onnx"


def field_head(number: int, size: int) -> bytes:
    """What comes before `size` bytes of a field: its tag, and the size in groups of seven bits."""
    groups = [size >> shift & 0x7F for shift in range(0, size.bit_length(), 7)]
    return bytes([number << 3 | 2, *(group | 0x80 for group in groups[:-1]), groups[-1]])


def _large_weights(model: Model) -> dict[str, np.ndarray]:
    return {name: a for name, a in model.weights.items() if a.size > MAX_SMALL_WEIGHT and _size(a)}


def weight_bytes(model: Model) -> int:
    return sum(_size(array) or array.nbytes for array in model.weights.values())


def _size(array: np.ndarray) -> int:
    """In a file. It is 0 for a dtype that only ONNX's own writer knows."""
    return array.nbytes if array.dtype.name.startswith("float8") else DType(array.dtype.name).nbytes(array.size)


def _stored(array: np.ndarray) -> np.ndarray:
    """NumPy gives a value of 4 bits a byte, and ONNX puts two in one."""
    return array if _size(array) == array.nbytes else np.frombuffer(numpy_helper.from_array(array).raw_data, "uint8")


def _header(name: str, array: np.ndarray) -> onnx.TensorProto:
    return onnx.TensorProto(name=name, dims=array.shape, data_type=element_type(array.dtype.name))


def _without_large_weights(model: Model) -> onnx.ModelProto:
    opsets = [helper.make_opsetid(domain, version) for domain, version in model.opsets.items()]
    # Before IR version 4, weights had to be listed as inputs too.
    version = max(helper.find_min_ir_version_for(opsets, ignore_unknown=True), 4)
    proto = onnx.ModelProto(ir_version=version, opset_import=opsets, producer_name="opforge")
    helper.set_model_props(proto, dict(model.metadata))
    graph, large = proto.graph, _large_weights(model)
    graph.name = "model"
    graph.node.extend(model.nodes)
    graph.input.extend(value_info(name, tensor) for name, tensor in model.inputs.items())
    graph.output.extend(value_info(name, model.tensors.get(name, TensorType())) for name in model.outputs)
    graph.initializer.extend(numpy_helper.from_array(a, name) for name, a in model.weights.items() if name not in large)
    return proto
