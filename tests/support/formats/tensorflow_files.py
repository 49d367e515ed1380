"""Write GraphDefs and SavedModels."""

import io
import struct
import zipfile
from dataclasses import dataclass

import numpy as np

from workers.converters.tensorflow.messages import MESSAGES

FLOAT, INT, LONG = np.dtype("float32"), np.dtype("int32"), np.dtype("int64")
STRING, RESOURCE = np.dtype(object), np.dtype("V8")
TYPE_NUMBERS = {"float32": 1, "float64": 2, "int32": 3, "uint8": 4, "int8": 6, "object": 7, "complex64": 8}
TYPE_NUMBERS |= {"int64": 9, "bool": 10, "float16": 19, "void64": 20}


@dataclass
class Call:
    """An attribute that names a function."""

    name: str


def array(value):
    """Python's numbers take TensorFlow's default types."""
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    made = np.asarray(value)
    return made.astype({"f": FLOAT, "i": INT, "S": STRING}.get(made.dtype.kind, made.dtype))


def shape_of(sizes):
    return {"dim": [{"size": -1 if size is None else size} for size in sizes]}


def _field(value):
    match value:
        case np.ndarray():
            content = {"string_val": list(value.flat)} if value.dtype == STRING else {"tensor_content": value.tobytes()}
            return "tensor", {"dtype": TYPE_NUMBERS[value.dtype.name], "tensor_shape": shape_of(value.shape), **content}
        case dict():
            return "tensor", value
        case np.dtype():
            return "type", TYPE_NUMBERS[value.name]
        case tuple():
            return "shape", shape_of(value)
        case Call(name):
            return "func", {"name": name.encode()}
        case str():
            return "s", value.encode()
        case list():
            fields = list(map(_field, value))
            return "list", {kind: [each for _, each in fields] for kind, _ in fields}
    return {bool: "b", int: "i", float: "f"}[type(value)], value


def node(text, **attrs):
    """`text` is the node's name, its op and its inputs. Among the attributes, a tuple is a shape."""
    name, op, *inputs = text.encode().split()
    entries = [{"key": key.encode(), "value": dict([_field(value)])} for key, value in attrs.items()]
    return {"name": name, "op": op, "input": inputs, "attr": entries}


def nodes(lines):
    """Nodes without attributes, with `;` between them."""
    return list(map(node, lines.split(";")))


def const(name, value, *controls):
    return node(" ".join([name, "Const", *controls]), value=array(value), dtype=array(value).dtype)


def placeholder(name, shape, dtype=FLOAT):
    return node(f"{name} Placeholder", dtype=dtype, shape=tuple(shape))


def function(name, arguments, body, results, effects=""):
    labels = [f"result{number}".encode() for number, _ in enumerate(results.split())]
    signature = {
        "name": name.encode(),
        "input_arg": [{"name": each} for each in arguments.encode().split()],
        "output_arg": [{"name": each} for each in labels],
    }
    returned = [{"key": key, "value": value} for key, value in zip(labels, results.encode().split(), strict=True)]
    awaited = [{"key": each, "value": each} for each in effects.encode().split()]
    return {"signature": signature, "node_def": body, "ret": returned, "control_ret": awaited}


def graph(*members, version=1000):
    """Of nodes and functions."""
    functions = [each for each in members if "signature" in each]
    main = [each for each in members if "signature" not in each]
    return MESSAGES["GraphDef"](node=main, library={"function": functions}, versions={"producer": version})


def frozen(*members, **options):
    return {"net.pb": graph(*members, **options).SerializeToString()}


def saved_model(members, **signatures):
    """A signature is its inputs and its outputs, each as tensors by key. The node `restore` restores the variables."""

    def ports(tensors):
        return [{"key": key.encode(), "value": {"name": name.encode()}} for key, name in tensors.items()]

    entries = [
        {"key": name.encode(), "value": {"inputs": ports(inputs), "outputs": ports(outputs)}}
        for name, (inputs, outputs) in signatures.items()
    ]
    meta_graph = {"meta_info_def": {"tags": [b"serve"]}, "graph_def": graph(*members), "signature_def": entries}
    meta_graph["saver_def"] = {"restore_op_name": b"restore"}
    return b"\x08\x01" + MESSAGES["SavedModel"](meta_graphs=[meta_graph]).SerializeToString()


def _checksum(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    crc ^= 0xFFFFFFFF
    return ((crc >> 15) + (crc << 17) + 0xA282EAD8) % 2**32


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + _varint(number >> 7)


def _table(rows):
    """LevelDB's table, with a block for each row."""
    table = bytearray()

    def add_block(entries):
        content = b"".join(b"\0" + _varint(len(key)) + _varint(len(value)) + key + value for key, value in entries)
        block, start = content + struct.pack("<IIB", 0, 1, 0), len(table)
        table.extend(block + struct.pack("<I", _checksum(block)))
        return _varint(start) + _varint(len(block) - 1)

    index = [(key, add_block([(key, value)])) for key, value in sorted(rows.items())]
    footer = add_block([]) + add_block(index)
    return bytes(table) + footer.ljust(40, b"\0") + struct.pack("<Q", 0xDB4775248B80FB57)


def checkpoint(variables, shard_count=1):
    """The files under `variables/`, for arrays by key."""
    shards = [b""] * shard_count
    rows = {b"": MESSAGES["BundleHeader"](num_shards=shard_count).SerializeToString()}
    for number, (key, value) in enumerate(variables.items()):
        shard, data = number % shard_count, value.tobytes()
        place = {"shard_id": shard, "offset": len(shards[shard]), "size": len(data), "crc32c": _checksum(data)}
        entry = MESSAGES["BundleEntry"](dtype=TYPE_NUMBERS[value.dtype.name], shape=shape_of(value.shape), **place)
        rows[key.encode()] = entry.SerializeToString()
        shards[shard] += data
    files = {f"variables/variables.data-{number:05}-of-{shard_count:05}": data for number, data in enumerate(shards)}
    return files | {"variables/variables.index": _table(rows)}


def zipped(files, folder=""):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(folder + name, content)
    return {"net.zip": buffer.getvalue()}


def assert_outputs(got, want, tolerance=1e-5):
    """A float64 reference stands for float32."""
    for ours, theirs in zip(got if isinstance(got, list | tuple) else [got], map(array, want), strict=True):
        expected = theirs.astype(FLOAT) if theirs.dtype == "float64" else theirs
        np.testing.assert_allclose(ours, expected, tolerance, tolerance, strict=True)


class Case:
    """One node. The model's inputs are the first `fed` operands or a list of them. A tuple is one input of the node."""

    def __init__(self, op, want, *operands, fed=1, **attrs):
        self.op, self.arguments, self.attrs = op, operands, attrs
        self.want = want if isinstance(want, list) else [want]
        self.operands = [array(x) for each in operands for x in (each if isinstance(each, tuple) else [each])]
        self.fed = fed if isinstance(fed, list) else range(fed)

    def files(self):
        names = [f"x{number}" for number, _ in enumerate(self.operands)]
        sources = [
            placeholder(name, x.shape, x.dtype) if number in self.fed else const(name, x)
            for number, (name, x) in enumerate(zip(names, self.operands, strict=True))
        ]
        return frozen(*sources, node(" ".join(["y", self.op, *names]), **self.attrs))

    def check(self, forge, **options):
        inputs = [{"name": f"x{number}"} for number in self.fed]
        outputs = [f"y:{number}" for number, _ in enumerate(self.want)]
        built = forge.files(self.files(), inputs=inputs, outputs=outputs, **options)
        assert_outputs(built(*(self.operands[number] for number in self.fed)), self.want)
