"""Write small .tflite files."""

from dataclasses import dataclass, field, replace

import flatbuffers
import numpy as np
from flatbuffers import flexbuffers

from workers.converters.tensorflow.messages import MESSAGES
from workers.converters.tflite.flatbuffer import Scalar, Text, Union, Vector
from workers.converters.tflite.schema import MODEL, OPERATORS

CODES = {name: code for code, name in OPERATORS.items()}
# Which member of BuiltinOptions the ops take.
MEMBERS = {
    1: "CONV_2D",
    2: "DEPTHWISE_CONV_2D",
    5: "AVERAGE_POOL_2D MAX_POOL_2D L2_POOL_2D",
    6: "SVDF",
    7: "RNN",
    8: "FULLY_CONNECTED",
    9: "SOFTMAX",
    10: "CONCATENATION",
    11: "ADD",
    12: "L2_NORMALIZATION",
    13: "LOCAL_RESPONSE_NORMALIZATION",
    14: "LSTM",
    15: "RESIZE_BILINEAR",
    17: "RESHAPE",
    19: "SPACE_TO_DEPTH",
    21: "MUL",
    23: "GATHER",
    27: "MEAN SUM REDUCE_PROD REDUCE_MAX REDUCE_MIN REDUCE_ANY REDUCE_ALL",
    28: "SUB",
    29: "DIV",
    30: "SQUEEZE",
    31: "UNIDIRECTIONAL_SEQUENCE_RNN",
    32: "STRIDED_SLICE",
    35: "SPLIT",
    40: "ARG_MAX",
    49: "TRANSPOSE_CONV",
    55: "SHAPE",
    57: "ARG_MIN",
    58: "FAKE_QUANT",
    59: "PACK",
    61: "ONE_HOT",
    64: "UNPACK",
    69: "BIDIRECTIONAL_SEQUENCE_LSTM",
    71: "UNIDIRECTIONAL_SEQUENCE_LSTM",
    74: "RESIZE_NEAREST_NEIGHBOR",
    75: "LEAKY_RELU",
    77: "MIRROR_PAD",
    79: "SPLIT_V",
    87: "REVERSE_SEQUENCE",
    92: "IF",
    93: "WHILE",
    94: "DEPTH_TO_SPACE",
    101: "BATCH_MATMUL",
    102: "CUMSUM",
    103: "CALL_ONCE",
    106: "CONV_3D CONV_3D_TRANSPOSE",
    111: "VAR_HANDLE",
    116: "GELU",
}
MEMBER_OF = {name: member for member, names in MEMBERS.items() for name in names.split()}
COMPOSITE_MEMBER = 21


@dataclass(eq=False)
class Tensor:
    """`fields` go into the file as they are. An input's `value` is what tests feed it."""

    dtype: str = "float32"
    shape: tuple = ()
    value: np.ndarray | None = None
    is_input: bool = False
    fields: dict = field(default_factory=dict)

    def having(self, **fields):
        return replace(self, fields=self.fields | fields)

    def quantized(self, scale, zero_point=0, axis=0):
        scale = np.ravel(scale)
        zero_points = np.broadcast_to(zero_point, scale.shape)
        return self.having(quantization={"scale": scale, "zero_point": zero_points, "quantized_dimension": axis})


def constant(value, **fields):
    """Plain numbers become float32 or int32."""
    array = np.asarray(value)
    if not isinstance(value, np.ndarray | np.generic):
        array = array.astype({"f": "float32", "i": "int32", "b": "bool"}[array.dtype.kind])
    return Tensor(array.dtype.name, array.shape, array, fields=fields)


def fed(value, **fields):
    return replace(constant(value, **fields), is_input=True)


def like(array):
    return Tensor(array.dtype.name, array.shape)


class Graph:
    def __init__(self, *inputs):
        self.tensors, self.operators, self.outputs = list(inputs), [], []

    @property
    def inputs(self):
        return [tensor for tensor in self.tensors if tensor.is_input]

    def op(self, op_type, *operands, out=None, **options):
        """An operand is a Tensor, a constant's value or None. `out` describes the output, or a list of them."""
        operands = [each if each is None or isinstance(each, Tensor) else constant(each) for each in operands]
        out = out or Tensor()
        outputs = out if isinstance(out, list) else [out]
        self.tensors += [each for each in dict.fromkeys([*operands, *outputs]) if each and each not in self.tensors]
        self.operators.append((op_type, operands, outputs, options))
        return out

    def giving(self, *outputs):
        self.outputs = list(outputs)
        return self

    def indices(self, tensors):
        return [-1 if tensor is None else self.tensors.index(tensor) for tensor in tensors]


def tables(*graphs, signatures=()):
    """The model as dicts, which a test may spoil before it is encoded."""
    types = list(dict.fromkeys(operator[0] for graph in graphs for operator in graph.operators))
    buffers = [{}]

    def tensor_table(tensor, name):
        table = {"name": name, "type": tensor.dtype, "shape": tensor.shape}
        if tensor.value is not None and not tensor.is_input:
            table["buffer"] = len(buffers)
            buffers.append({"data": np.frombuffer(tensor.value.tobytes(), "uint8")})
        return table | tensor.fields

    def operator_table(graph, op_type, inputs, outputs, options):
        table = {"opcode_index": types.index(op_type), "inputs": graph.indices(inputs)}
        return table | {"outputs": graph.indices(outputs)} | _options(op_type, options)

    subgraphs = [
        {
            "tensors": [tensor_table(tensor, f"t{at}") for at, tensor in enumerate(graph.tensors)],
            "inputs": graph.indices(graph.inputs),
            "outputs": graph.indices(graph.outputs),
            "operators": [operator_table(graph, *operator) for operator in graph.operators],
        }
        for graph in graphs
    ]
    model = {"version": 3, "operator_codes": [_code(name) for name in types], "subgraphs": subgraphs}
    return model | {"buffers": buffers, "signature_defs": list(signatures)}


def _code(op_type):
    code = CODES.get(op_type, CODES["CUSTOM"])
    table = {"builtin_code": code, "deprecated_builtin_code": min(code, 127)}
    return table if op_type in CODES else table | {"custom_code": op_type}


def _options(op_type, options):
    if op_type not in CODES:
        return {"custom_options": np.frombuffer(options.get("raw") or flexbuffers.Dumps(options), "uint8")}
    if op_type == "STABLEHLO_COMPOSITE":
        return {"builtin_options_2_type": COMPOSITE_MEMBER, "builtin_options_2": options}
    return {"builtin_options_type": MEMBER_OF[op_type], "builtin_options": options} if op_type in MEMBER_OF else {}


def encode(model):
    builder = flatbuffers.Builder()
    builder.Finish(_table(builder, MODEL, model), b"TFL3")
    return bytes(builder.Output())


def files(*graphs, **fields):
    return {"net.tflite": encode(tables(*graphs, **fields))}


def _table(builder, layout, fields):
    """Fields that the layout lacks take the slots after its own."""
    names = list(dict.fromkeys([*layout, *fields]))
    kinds = {name: layout.get(name) or _unread_kind(value) for name, value in fields.items()}
    for name, kind in kinds.items():
        if isinstance(kind, Union):
            kinds[name] = kind.members[fields[f"{name}_type"]]
    offsets = {name: _offset(builder, kind, fields[name]) for name, kind in kinds.items() if type(kind) is not Scalar}
    builder.StartObject(len(names))
    for name, kind in kinds.items():
        if name in offsets:
            builder.PrependUOffsetTRelativeSlot(names.index(name), offsets[name], 0)
        else:
            number = kind.labels.index(fields[name]) if isinstance(fields[name], str) else fields[name]
            builder.PrependSlot(kind.flags, names.index(name), number, kind.default)
    return builder.EndObject()


def _unread_kind(value):
    """The reader skips some fields that LiteRT needs. A little-endian int32 serves for a narrower one too."""
    return Text() if isinstance(value, str) else Scalar(flatbuffers.number_types.Int32Flags)


def _offset(builder, kind, value):
    if isinstance(kind, Text):
        return builder.CreateString(value)
    if not isinstance(kind, Vector):
        return _table(builder, kind, value)
    if isinstance(kind.item, Scalar):
        array = np.asarray(value, flatbuffers.number_types.to_numpy_type(kind.item.flags))
        builder.Prep(16, array.nbytes)
        return builder.CreateNumpyVector(array)
    items = [_table(builder, kind.item, each) for each in value]
    builder.StartVector(4, len(items), 4)
    for item in reversed(items):
        builder.PrependUOffsetTRelative(item)
    return builder.EndVector()


def flex(op, **attrs):
    """The options of a Flex op, from each attribute's field and value."""
    node = MESSAGES["Node"](op=op.encode(), attr=[{"key": key.encode(), "value": each} for key, each in attrs.items()])
    builder = flexbuffers.Builder()
    with builder.Vector():
        builder.String(op)
        # The builder takes only text, and these bytes are all ASCII.
        builder.String(node.SerializeToString().decode())
    return {"raw": bytes(builder.Finish())}
