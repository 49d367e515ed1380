"""The fields of TensorFlow's protobuf messages that inference needs."""

from workers.converters.common.protobufs import Enum, declare

# In the order of their numbers. Each has a twin for references to variables, 100 further on.
DATA_TYPES = (
    *("INVALID", "FLOAT", "DOUBLE", "INT32", "UINT8", "INT16", "INT8", "STRING", "COMPLEX64", "INT64", "BOOL"),
    *("QINT8", "QUINT8", "QINT32", "BFLOAT16", "QINT16", "QUINT16", "UINT16", "COMPLEX128", "HALF", "RESOURCE"),
    *("VARIANT", "UINT32", "UINT64", "FLOAT8_E5M2", "FLOAT8_E4M3FN", "FLOAT8_E4M3FNUZ", "FLOAT8_E4M3B11FNUZ"),
    *("FLOAT8_E5M2FNUZ", "INT4", "UINT4", "INT2", "UINT2", "FLOAT4_E2M1FN"),
)
REFERENCE_OFFSET = 100
# An attribute holds one of these, or a list of them.
ATTR_VALUES = {"s": (2, "bytes"), "i": (3, "int64"), "f": (4, "float"), "b": (5, "bool")}
ATTR_VALUES |= {"type": (6, "DataType"), "shape": (7, "Shape"), "tensor": (8, "Tensor")}

MESSAGES = declare(
    "tensorflow",
    {
        "DataType": Enum(
            {f"DT_{name}": number for number, name in enumerate(DATA_TYPES)}
            | {f"DT_{name}_REF": number + REFERENCE_OFFSET for number, name in enumerate(DATA_TYPES)}
        ),
        "Dim": {"size": (1, "int64")},
        "Shape": {"dim": (2, "Dim[]"), "unknown_rank": (3, "bool")},
        "Tensor": {
            "dtype": (1, "DataType"),
            "tensor_shape": (2, "Shape"),
            "tensor_content": (4, "bytes"),
            "float_val": (5, "float[]"),
            "double_val": (6, "double[]"),
            "int_val": (7, "int32[]"),
            "string_val": (8, "bytes[]"),
            "scomplex_val": (9, "float[]"),
            "int64_val": (10, "int64[]"),
            "bool_val": (11, "bool[]"),
            "dcomplex_val": (12, "double[]"),
            "half_val": (13, "int32[]"),
            "uint32_val": (16, "uint32[]"),
            "uint64_val": (17, "uint64[]"),
        },
        "FunctionName": {"name": (1, "bytes")},
        "AttrList": {name: (at, f"{kind}[]") for name, (at, kind) in ATTR_VALUES.items()}
        | {"func": (9, "FunctionName[]")},
        "Attr": {"list": (1, "AttrList"), **ATTR_VALUES, "func": (10, "FunctionName")},
        "AttrEntry": {"key": (1, "bytes"), "value": (2, "Attr")},
        "Node": {"name": (1, "bytes"), "op": (2, "bytes"), "input": (3, "bytes[]"), "attr": (5, "AttrEntry[]")},
        "Argument": {"name": (1, "bytes")},
        "FunctionSignature": {"name": (1, "bytes"), "input_arg": (2, "Argument[]"), "output_arg": (3, "Argument[]")},
        "NameEntry": {"key": (1, "bytes"), "value": (2, "bytes")},
        "Function": {
            "signature": (1, "FunctionSignature"),
            "node_def": (3, "Node[]"),
            "ret": (4, "NameEntry[]"),
            "control_ret": (6, "NameEntry[]"),
        },
        "Library": {"function": (1, "Function[]")},
        "Versions": {"producer": (1, "int32")},
        "GraphDef": {"node": (1, "Node[]"), "library": (2, "Library"), "versions": (4, "Versions")},
        "TensorInfo": {"name": (1, "bytes"), "dtype": (2, "DataType"), "tensor_shape": (3, "Shape")},
        "TensorInfoEntry": {"key": (1, "bytes"), "value": (2, "TensorInfo")},
        "Signature": {"inputs": (1, "TensorInfoEntry[]"), "outputs": (2, "TensorInfoEntry[]")},
        "SignatureEntry": {"key": (1, "bytes"), "value": (2, "Signature")},
        "MetaInfo": {"tags": (4, "bytes[]")},
        "Saver": {"restore_op_name": (3, "bytes")},
        "NodeList": {"value": (1, "bytes[]")},
        "Collection": {"node_list": (1, "NodeList")},
        "CollectionEntry": {"key": (1, "bytes"), "value": (2, "Collection")},
        "MetaGraph": {
            "meta_info_def": (1, "MetaInfo"),
            "graph_def": (2, "GraphDef"),
            "saver_def": (3, "Saver"),
            "collection_def": (4, "CollectionEntry[]"),
            "signature_def": (5, "SignatureEntry[]"),
        },
        "SavedModel": {"meta_graphs": (2, "MetaGraph[]")},
        "BundleHeader": {"num_shards": (1, "int32"), "endianness": (2, "int32")},
        "BundleEntry": {
            "dtype": (1, "DataType"),
            "shape": (2, "Shape"),
            "shard_id": (3, "int32"),
            "offset": (4, "int64"),
            "size": (5, "int64"),
            "crc32c": (6, "fixed32"),
        },
    },
)
