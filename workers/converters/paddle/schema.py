"""The protobuf messages of a .pdmodel and of a weight's header."""

from workers.converters.common.protobufs import declare

DTYPES = dict(enumerate(("bool", "int16", "int32", "int64", "float16", "float32", "float64"))) | {
    20: "uint8",
    21: "int8",
    22: "bfloat16",
}
# Two kinds of variable.
DENSE_TENSOR, TENSOR_ARRAY = 7, 13

# An attribute's type is its place in this table, which has the field that holds its value.
ATTRIBUTE_FIELDS = {
    "i": (3, "int32"),
    "f": (4, "float"),
    "s": (5, "string"),
    "ints": (6, "int32[]"),
    "floats": (7, "float[]"),
    "strings": (8, "string[]"),
    "b": (10, "bool"),
    "bools": (11, "bool[]"),
    "block_idx": (12, "int32"),
    "l": (13, "int64"),
    "blocks_idx": (14, "int32[]"),
    "longs": (15, "int64[]"),
    "float64s": (16, "double[]"),
    "var_name": (17, "string"),
    "vars_name": (18, "string[]"),
    "float64": (19, "double"),
    "scalar": (20, "Scalar"),
    "scalars": (21, "Scalar[]"),
}
SCALAR_FIELDS = {1: "b", 2: "i", 3: "r"}

_MESSAGES = declare(
    "paddle",
    {
        "Scalar": {"type": (1, "int32"), "b": (2, "bool"), "i": (3, "int64"), "r": (4, "double")},
        "Attr": {"name": (1, "string"), "type": (2, "int32"), **ATTRIBUTE_FIELDS},
        "Slot": {"parameter": (1, "string"), "arguments": (2, "string[]")},
        "OpDesc": {"inputs": (1, "Slot[]"), "outputs": (2, "Slot[]"), "type": (3, "string"), "attrs": (4, "Attr[]")},
        "TensorDesc": {"data_type": (1, "int32"), "dims": (2, "int64[]")},
        "DenseTensorDesc": {"tensor": (1, "TensorDesc")},
        "VarType": {"type": (1, "int32"), "dense_tensor": (3, "DenseTensorDesc")},
        "VarDesc": {"name": (1, "string"), "type": (2, "VarType"), "persistable": (3, "bool")},
        "BlockDesc": {"vars": (3, "VarDesc[]"), "ops": (4, "OpDesc[]")},
        "Version": {"version": (1, "int64")},
        "ProgramDesc": {"blocks": (1, "BlockDesc[]"), "version": (4, "Version")},
    },
)
ProgramDesc, TensorDesc = _MESSAGES["ProgramDesc"], _MESSAGES["TensorDesc"]
