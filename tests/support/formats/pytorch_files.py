"""Write a `.pt2` as torch.export.save does, with no torch."""

import io
import json
import math
import zipfile
from dataclasses import dataclass
from itertools import count

import numpy as np

DTYPES = {"uint8": 1, "int32": 4, "int64": 5, "float32": 7, "bool": 12, "bfloat16": 13}
HINT = 4


@dataclass(frozen=True)
class Name:
    name: str
    is_size: bool = False


def _size(size):
    """A string is a symbol."""
    if isinstance(size, int):
        return {"as_int": size}
    return {"as_expr": {"expr_str": f"Symbol('{size}', positive=True, integer=True)", "hint": {"as_int": HINT}}}


def meta(shape, dtype="float32", strides=None, offset=0):
    hints = [size if isinstance(size, int) else HINT for size in shape]
    strides = strides or [math.prod(hints[axis + 1 :]) for axis in range(len(shape))]
    places = {"sizes": list(map(_size, shape)), "strides": list(map(_size, strides)), "storage_offset": _size(offset)}
    return {"dtype": DTYPES[dtype], "device": {"type": "cpu", "index": None}, "layout": 7, **places}


def _argument(value):
    if isinstance(value, Name):
        return {"as_sym_int": {"as_name": value.name}} if value.is_size else {"as_tensor": {"name": value.name}}
    if isinstance(value, Program):
        return {"as_graph": {"name": "submod", "graph": value.graph}}
    if isinstance(value, list) and any(isinstance(each, Name) and not each.is_size for each in value):
        return {"as_optional_tensors": list(map(_argument, value))}
    if isinstance(value, list) and any(isinstance(each, Name) for each in value):
        return {"as_sym_ints": [{"as_name": x.name} if isinstance(x, Name) else {"as_int": x} for x in value]}
    kinds = {type(None): "none", bool: "bool", int: "int", float: "float", str: "string", list: "ints"}
    return {f"as_{kinds[type(value)]}": True if value is None else value}


class Program:
    def __init__(self, guards=(), **ranges):
        self.graph = {"inputs": [], "outputs": [], "nodes": [], "tensor_values": {}, "sym_int_values": {}}
        self.signature = {"input_specs": [], "output_specs": []}
        self.ranges = {name: {"min_val": low, "max_val": high} for name, (low, high) in ranges.items()}
        self.guards, self.config, self.storages, self._numbers = list(guards), {}, {}, count()

    def _placeholder(self, name, described):
        self.graph["tensor_values"][name] = described
        self.graph["inputs"].append(_argument(Name(name)))
        return Name(name)

    def input(self, name, shape, dtype="float32"):
        self.signature["input_specs"].append({"user_input": {"arg": _argument(Name(name))}})
        return self._placeholder(name, meta(shape, dtype))

    def weight(self, name, array, kind="parameter", storage=None, described=None):
        """`storage` names the weight whose bytes it shares."""
        described = described or meta(array.shape, array.dtype.name)
        self.storages.setdefault(storage or name, array.tobytes())
        self.config[name] = {"path_name": storage or name, "use_pickle": False, "tensor_meta": described}
        self.signature["input_specs"].append({kind: {"arg": {"name": name}, f"{kind}_name": name}})
        return self._placeholder(name, described)

    def call(self, target, result, *args, name=None, **kwargs):
        """`result` is a shape of float32, a `meta`, "size" for a symbolic number, or None for no result."""
        output = Name(name or f"{target.split('.')[1]}_{next(self._numbers)}", result == "size")
        if output.is_size:
            self.graph["sym_int_values"][output.name] = _size("s")
        elif result is not None:
            self.graph["tensor_values"][output.name] = result if isinstance(result, dict) else meta(result)
        inputs = [{"name": f"arg{at}", "arg": _argument(each), "kind": 1} for at, each in enumerate(args)]
        inputs += [{"name": key, "arg": _argument(each), "kind": 2} for key, each in kwargs.items()]
        target = f"torch.ops.{target}" + ".default" * (target.count(".") == 1 and "higher_order" not in target)
        outputs = [] if result is None else [_argument(output)]
        self.graph["nodes"].append({"target": target, "inputs": inputs, "outputs": outputs, "name": output.name})
        return output

    def returns(self, *outputs, **mutations):
        self.graph["outputs"] = list(map(_argument, [*mutations.values(), *outputs]))
        specs = [{"buffer_mutation": {"arg": {"name": y.name}, "buffer_name": name}} for name, y in mutations.items()]
        self.signature["output_specs"] = specs + [{"user_output": {"arg": _argument(each)}} for each in outputs]
        return self

    def entries(self):
        program = {"graph_module": {"graph": self.graph, "signature": self.signature}, "guards_code": self.guards}
        program |= {"range_constraints": self.ranges, "schema_version": {"major": 8, "minor": 20}}
        return {f"data/weights/{name}": data for name, data in self.storages.items()} | {
            "data/weights/model_weights_config.json": json.dumps({"config": self.config}),
            "data/constants/model_constants_config.json": '{"config": {}}',
            "models/model.json": json.dumps(program),
            "data/sample_inputs/model.pt": b"\x80\x02cno_such_module\nno_such_class\n.",
            "archive_format": "pt2",
            "byteorder": "little",
        }

    def files(self):
        return {"model.pt2": zipped(self.entries())}


def zipped(entries, root="model/", compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", compression) as archive:
        for name, data in entries.items():
            archive.writestr(root + name, data)
    return buffer.getvalue()


def dense_layer(weight, batch=2, **ranges):
    p = Program(**ranges)
    w, x = p.weight("w", np.asarray(weight)), p.input("x", [batch, weight.shape[1]])
    product = p.call("aten.linear", [batch, len(weight)], x, w, name="linear")
    return p.returns(p.call("aten.relu", [batch, len(weight)], product, name="relu"))
