"""Write small Paddle models in both formats. They are encoded by hand, so that the readers' schemas are tested too."""

import json
import struct
from itertools import count

import numpy as np
import pytest

from tests.support.formats.caffe_building import field, varint

DTYPE_NUMBERS = {"bool": 0, "int32": 2, "int64": 3, "float32": 5, "float64": 6, "bfloat16": 22}
DTYPE_TAGS = {"bool": "t_bool", "int32": "t_i32", "int64": "t_i64", "float32": "t_f32", "float64": "t_f64"}
DTYPE_TAGS |= {"bfloat16": "t_bf16"}
# An attribute's type number and field, alone and in a list.
ATTRIBUTES = {bool: (6, 10, 7, 11), int: (0, 3, 3, 6), float: (1, 4, 4, 7), str: (2, 5, 5, 8)}
JSON_TAGS = {bool: "0.a_bool", int: "0.a_i32", float: "0.a_f32", str: "0.a_str"}
PADDLE_2, PADDLE_3 = 2_006_002, 3_003_001


def tensor_desc(dtype, shape):
    return field(1, DTYPE_NUMBERS[dtype]) + b"".join(field(2, size) for size in shape)


def stored(array):
    desc = tensor_desc(array.dtype.name, array.shape)
    return struct.pack("<IQIi", 0, 0, 0, len(desc)) + desc + array.tobytes()


def pdiparams(weights):
    return b"".join(stored(weights[name]) for name in sorted(weights))


def _with_weights(files, weights):
    return files | ({"net.pdiparams": pdiparams(weights)} if weights else {})


def _encoded(number, value):
    if isinstance(value, float):
        return varint(number * 8 + 5) + struct.pack("<f", value)
    return field(number, value.encode() if isinstance(value, str) else int(value))


def _attribute(name, value):
    if name == "sub_block":
        return field(1, b"sub_block") + field(2, 8) + field(12, value)
    value = DTYPE_NUMBERS[value] if name.endswith("dtype") else value
    items = value if isinstance(value, list) else [value]
    kind, number = ATTRIBUTES[type(items[0]) if items else int][2 * isinstance(value, list) :][:2]
    return field(1, name.encode()) + field(2, kind) + b"".join(_encoded(number, each) for each in items)


def op(kind, inputs, outputs, **attrs):
    """An op of a .pdmodel. Each slot has its variables' names as words; a bare text is the slot X or Out."""

    def slots(number, table):
        listed = ((slot.encode(), names.encode().split()) for slot, names in table.items())
        return b"".join(field(number, field(1, s) + b"".join(field(2, n) for n in names)) for s, names in listed)

    sides = slots(1, {"X": inputs} if isinstance(inputs, str) else inputs)
    sides += slots(2, {"Out": outputs} if isinstance(outputs, str) else outputs)
    return sides + field(3, kind.encode()) + b"".join(field(4, _attribute(*each)) for each in attrs.items())


def variable(name, dtype, shape, persistable=False):
    kind = field(1, 7) + field(3, field(1, tensor_desc(dtype, shape)))
    return field(1, name.encode()) + field(2, kind) + field(3, int(persistable))


def _block(index, variables, ops):
    head = field(1, index) + field(2, 0 if index else -1)
    return field(1, head + b"".join(field(3, each) for each in variables) + b"".join(field(4, each) for each in ops))


def pdmodel(ops, inputs, outputs, weights=None, *, variables=(), blocks=(), version=PADDLE_2):
    """The files of a model. An input is an array, or the shape of a float32 one."""
    described = {
        name: ("float32", x) if isinstance(x, tuple) else (x.dtype.name, x.shape) for name, x in inputs.items()
    }
    variables = [*variables, *(variable(name, *each) for name, each in described.items())]
    variables += [variable(name, x.dtype.name, x.shape, True) for name, x in (weights or {}).items()]
    feeds = [op("feed", "feed", name, col=col) for col, name in enumerate(inputs)]
    fetches = [op("fetch", name, "fetch", col=col) for col, name in enumerate(outputs.split())]
    program = _block(0, variables, [*reversed(feeds), *ops, *reversed(fetches)])
    program += b"".join(_block(index, (), each) for index, each in enumerate(blocks, 1))
    return _with_weights({"net.pdmodel": program + field(4, field(1, version))}, weights)


def _json_attribute(value):
    if isinstance(value, list):
        return {"#": "0.a_array", "D": [_json_attribute(each) for each in value]}
    return {"#": JSON_TAGS[type(value)], "D": value}


def _json_type(dtype="float32", shape=(-1, -1)):
    return {"#": "0.t_dtensor", "D": [{"#": f"0.{DTYPE_TAGS[dtype]}"}, list(shape), "NCHW", [], 0]}


class JsonProgram:
    """A program of Paddle 3. Its methods give the numbers of new values."""

    def __init__(self, minor=3):
        self.ops, self.weights, self.numbers, self.minor = [], {}, count(1), minor

    def add(self, tag, operands, types, attrs):
        results = [{"%": next(self.numbers), "TT": each} for each in types]
        listed = [{"N": name, "AT": _json_attribute(value)} for name, value in attrs.items()]
        self.ops.append({"#": tag, "A": listed, "I": [{"%": each} for each in operands], "O": results})
        return [each["%"] for each in results]

    def op(self, kind, *operands, **attrs):
        return self.add(f"1.{kind}", operands, [_json_type()], attrs)[0]

    def op_with_results(self, kind, operands, lengths, attrs):
        """A length is that of a list of tensors, or None for a tensor. The lists come back unpacked."""
        types = [_json_type() if n is None else {"#": "0.t_vec", "D": [_json_type()] * n} for n in lengths]
        results = zip(self.add(f"1.{kind}", operands, types, attrs), lengths, strict=True)
        parts = [[each] if n is None else self.add("0.split", [each], [_json_type()] * n, {}) for each, n in results]
        return [each for part in parts for each in part]

    def input(self, name, array):
        return self.add("1.data", [], [_json_type(array.dtype.name, array.shape)], {"name": name})[0]

    def weight(self, name, array, is_saved=True):
        number = next(self.numbers)
        if is_saved:
            self.weights[name] = array
        result = {"%": number, "TT": _json_type(array.dtype.name, array.shape)}
        self.ops.append({"#": "p", "A": [0, 1, 1, name], "O": result, "OA": [int(is_saved), 0, 1]})
        return number

    def constant(self, value):
        if isinstance(value, list):
            return self.op("full_int_array", value=value, dtype="int64")
        return self.op("full", shape=[1], value=float(value), dtype=np.asarray(value).dtype.name)

    def combined(self, members):
        return self.add("0.combine", members, [{"#": "0.t_vec", "D": [_json_type()] * len(members)}], {})[0]

    def region(self, build, arguments=()):
        """`build` adds the region's ops, and gives what it yields."""
        outer, self.ops = self.ops, []
        self.add("2.yield", build(*arguments), [], {})
        block, self.ops = {"args": [{"#": each} for each in arguments], "ops": self.ops}, outer
        return {"blocks": [block]}

    def control(self, kind, operands, result_count, *regions):
        results = self.add(f"1.{kind}", operands, [_json_type()] * result_count, {})
        self.ops[-1]["regions"] = list(regions)
        return results

    def files(self, *outputs):
        for col, output in enumerate(outputs):
            self.op("fetch", output, name=f"fetch_name_{col}", col=col)
        base = {"magic": "pir", "version": self.minor + 1}
        program = {"base_code": base, "program": {"regions": [{"blocks": [{"ops": self.ops}]}]}}
        return _with_weights({"net.json": json.dumps(program).encode()}, self.weights)


class Case:
    """One op in both formats, and what it gives.

    `types` is the op's name in Paddle 3 and then in a .pdmodel, with "-" where it has none. The operands are in Paddle
    3's order, under their slots' names: arrays, tuples of arrays, None, or plain values, which are attributes in a
    .pdmodel. `outputs` has the slots, with a count after a list's; a result that `want` has as None is not read.
    """

    def __init__(self, types, operands, want, outputs="Out", *, new=None, old=None, **attrs):
        self.types = {"json": types.split()[0], "pdmodel": types.split()[-1]}
        self.operands = operands if isinstance(operands, dict) else {"X": operands}
        self.want = want if isinstance(want, list) else [want]
        self.attrs = {"json": attrs | (new or {}), "pdmodel": attrs | (old or {})}
        slots = (word.partition("*") for word in outputs.split())
        self.outputs = {slot: int(length) if length else None for slot, _, length in slots}
        self.forms = [form for form, name in self.types.items() if name != "-"]
        groups = {slot: x if isinstance(x, tuple) else (x,) for slot, x in self.operands.items()}
        self.tensors = {
            slot: {f"{slot}_{at}": x for at, x in enumerate(group)}
            for slot, group in groups.items()
            if isinstance(group[0], np.ndarray)
        }
        self.inputs = {name: x for group in self.tensors.values() for name, x in group.items()}

    def files(self, form):
        return self._json() if form == "json" else self._pdmodel()

    def saved_by(self, version):
        """The files that a version such as "2.6" or "3.1" writes."""
        return self._json(int(version[2:])) if version >= "3" else self._pdmodel()

    def _read(self, results):
        return [result for result, want in zip(results, self.want, strict=False) if want is not None]

    def _json(self, minor=3):
        program, operands = JsonProgram(minor), []
        for slot, value in self.operands.items():
            members = [program.input(*each) for each in self.tensors.get(slot, {}).items()]
            if members:
                operands.append(program.combined(members) if isinstance(value, tuple) else members[0])
            else:
                operands.append(0 if value is None else program.constant(value))
        results = program.op_with_results(self.types["json"], operands, self.outputs.values(), self.attrs["json"])
        return program.files(*self._read(results))

    def _pdmodel(self):
        inputs = {slot: " ".join(group) for slot, group in self.tensors.items()}
        plain = {slot: value for slot, value in self.operands.items() if slot not in inputs and value is not None}
        outputs = {slot: " ".join(f"{slot}.{at}" for at in range(n or 1)) for slot, n in self.outputs.items()}
        only = op(self.types["pdmodel"], inputs, outputs, **plain, **self.attrs["pdmodel"])
        return pdmodel([only], self.inputs, " ".join(self._read(" ".join(outputs.values()).split())))

    def check(self, got):
        wanted = [np.asarray(each) for each in self.want if each is not None]
        for result, want in zip(got if isinstance(got, list) else [got], wanted, strict=True):
            assert (result.shape, result.dtype.kind) == (want.shape, want.dtype.kind)
            np.testing.assert_allclose(result, want, rtol=1e-4, atol=1e-5)


def in_each_form(cases):
    return [pytest.param(case, form, id=f"{case.types[form]}-{form}") for case in cases for form in case.forms]
