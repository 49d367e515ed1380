"""Read the protobuf program of Paddle 1 and 2."""

import re
from collections.abc import Mapping
from typing import Any

from google.protobuf.message import DecodeError

from workers.converters.paddle import schema
from workers.converters.paddle.program import Op, PaddleProgram, stated
from workers.converters.paddle.spellings import Spelling
from workers.graph.refusals import damaged, not_understood

DTYPE_ATTRS = ("dtype", "in_dtype", "out_dtype")
# Before Paddle 2.5 these gave the shape [1] for a scalar, and the variable's stated shape says so.
ONCE_NEVER_SCALAR = re.compile(
    r"reduce_\w+|arg_m..|(strided_)?slice|squeeze2?|matmul(_v2)?|\w+_norm|mean|size|dot|dist"
)
# The ranges that quantisation tools note on ops that still compute in floats.
NOTED_RANGE = re.compile(r"(out|\w+\d)_threshold")

Slots = dict[str, list[str]]


def read_program(data: bytes, file: str, spellings: Mapping[str, Spelling]) -> PaddleProgram:
    try:
        reader = _Reader(schema.ProgramDesc.FromString(data), spellings)
        reader.program.ops = reader.block(0)
    except DecodeError:
        raise damaged(file, "is cut short, damaged or no Paddle program") from None
    except (LookupError, TypeError, ValueError, RecursionError) as error:
        raise not_understood(file, "Paddle", error) from None
    program = reader.program
    program.inputs, program.outputs = ([side[col] for col in sorted(side)] for side in (reader.feeds, reader.fetches))
    return program


class _Reader:
    def __init__(self, desc: Any, spellings: Mapping[str, Spelling]) -> None:
        self.spellings = spellings
        # Each is read once, so that blocks cannot form a cycle.
        self.unread = dict(enumerate(desc.blocks))
        self.version = divmod(desc.version.version // 1000, 1000)
        self.program = PaddleProgram()
        self.feeds: dict[int, str] = {}
        self.fetches: dict[int, str] = {}

    def block(self, index: int) -> list[Op]:
        block, ops = self.unread.pop(index), []
        for variable in block.vars:
            name, tensor = _text(variable.name), variable.type.dense_tensor.tensor
            if variable.type.type == schema.TENSOR_ARRAY:
                ops.append(Op(name, "pd_op.create_array", [], [name]))
            elif variable.type.type == schema.DENSE_TENSOR:
                self.program.tensors[name] = stated(schema.DTYPES.get(tensor.data_type), tensor.dims)
                if variable.persistable:
                    self.program.parameters.add(name)
        for desc in block.ops:
            ops += self._ops(_text(desc.type), _slots(desc.inputs), _slots(desc.outputs), desc.attrs)
        return ops

    def _ops(self, kind: str, inputs: Slots, outputs: Slots, descs: Any) -> list[Op]:
        attrs, variables = _attributes(descs)
        if kind == "feed":
            self.feeds[int(attrs.get("col", len(self.feeds)))] = outputs["Out"][0]
            return []
        if kind == "fetch":
            self.fetches[int(attrs.get("col", len(self.fetches)))] = inputs["X"][0]
            return []
        if "sub_block" in attrs:
            return [self._control(kind, inputs, outputs, attrs)]
        if kind not in self.spellings:
            inputs |= variables
            op = Op(next(iter(_flat(outputs)), kind), kind, _flat(inputs), _flat(outputs), attrs)
            op.input_labels = [slot for slot in inputs for _ in inputs[slot]]
            op.output_labels = [slot for slot in outputs for _ in outputs[slot]]
            return [op]
        if kind == "write_to_array":
            inputs["Array"] = outputs["Out"]
        if self.spellings[kind].is_versioned:
            attrs["saved_by"] = self.version
        op = self._spelled(kind, self.spellings[kind], inputs | variables, outputs, attrs)
        tensor = self.program.tensors.get(op.name)
        if ONCE_NEVER_SCALAR.fullmatch(kind) and tensor and tensor.shape == (1,):
            return [op, Op(op.name, "reshape2", [op.name], [op.name], {"shape": [-1]})]
        return [op]

    def _spelled(self, kind: str, spelling: Spelling, inputs: Slots, outputs: Slots, attrs: dict[str, Any]) -> Op:
        written = [name for slot in spelling.outputs for name in outputs.pop(slot, [""])]
        # The others serve training, and some update a weight in place.
        written += [name for name in _flat(outputs) if name not in self.program.parameters]
        op = Op(next(filter(None, written), kind), kind, [], written)
        for parameter, ways in spelling.operands.items():
            for way in ways:
                names, value = inputs.pop(way.removesuffix("*"), None), attrs.pop(way, None)
                if parameter in op.slots or parameter in op.attrs:
                    continue
                if names:
                    op.slots[parameter] = names if way.endswith("*") or len(names) > 1 else names[0]
                elif value is not None:
                    op.attrs[parameter] = value
        op.slots |= inputs
        op.attrs |= {spelling.renames.get(name, name): value for name, value in attrs.items()}
        return op

    def _control(self, kind: str, inputs: Slots, outputs: Slots, attrs: dict[str, Any]) -> Op:
        block, written = self.block(attrs.pop("sub_block")), outputs.get("Out", [])
        condition = (inputs.get("Condition") or inputs.get("Cond") or [""])[0]
        if kind == "while":
            written = [condition, *written]
        return Op(next(iter(written), kind), kind, [], written, attrs, {"condition": condition}, [block])


def _attributes(descs: Any) -> tuple[dict[str, Any], Slots]:
    """The attributes that have values, and those that name variables."""
    attrs, variables = {}, {}
    for desc in descs:
        name, field = _text(desc.name), list(schema.ATTRIBUTE_FIELDS)[desc.type]
        value = _value(desc, field)
        if field in ("var_name", "vars_name"):
            variables[name] = [_text(each) for each in (value if isinstance(value, list) else [value])]
        elif name in DTYPE_ATTRS:
            attrs[name] = None if value == -1 else schema.DTYPES.get(value, f"number {value}")
        # A fusion that is switched on stays, to be refused.
        elif not (name.startswith("fuse") and not value) and not NOTED_RANGE.fullmatch(name):
            attrs[name] = value
    return attrs, variables


def _value(desc: Any, field: str) -> Any:
    value = getattr(desc, field)
    if field == "scalar":
        return getattr(value, schema.SCALAR_FIELDS[value.type])
    if field == "scalars":
        return [getattr(each, schema.SCALAR_FIELDS[each.type]) for each in value]
    return list(value) if schema.ATTRIBUTE_FIELDS[field][1].endswith("[]") else value


def _slots(descs: Any) -> Slots:
    return {_text(each.parameter): [_text(name) for name in each.arguments] for each in descs if each.arguments}


def _flat(slots: Slots) -> list[str]:
    return [name for names in slots.values() for name in names]


def _text(name: str | bytes) -> str:
    if isinstance(name, bytes):  # What protobuf gives for broken UTF-8.
        raise TypeError(name)
    return name
