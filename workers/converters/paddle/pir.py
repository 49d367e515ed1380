"""Read the JSON program of Paddle 3, whose values are numbered. A tensor is named by its number, as in "%14"."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from workers.converters.paddle.program import COPY, Op, PaddleProgram, stated
from workers.converters.paddle.spellings import PIR_PREFIX, Spelling, Version
from workers.graph.refusals import damaged, not_understood

DIALECTS = {"0": "builtin", "1": "pd_op", "2": "cf"}
DTYPES = {f"t_i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)} | {"t_bool": "bool", "t_ui8": "uint8"}
DTYPES |= {f"t_f{bits}": f"float{bits}" for bits in (16, 32, 64)} | {"t_bf16": "bfloat16"}
# An op whose name ends in "_" overwrites its first operand, except for these, which update statistics.
KEEP_THEIR_INPUT = {"pd_op.batch_norm", "pd_op.sync_batch_norm", "pd_op.rnn"}
RNN_DROPOUT_STATE = 4

Json = dict[str, Any]
# A variable, or those of a list of tensors.
Operand = str | list[str]


def read_program(data: bytes, file: str, spellings: Mapping[str, Spelling]) -> PaddleProgram:
    try:
        saved = json.loads(data.decode("utf-8-sig"), parse_int=lambda digits: int(np.int64(digits)))
        main = saved["program"]["regions"][0]
    except (LookupError, TypeError, ValueError, ArithmeticError, RecursionError):
        raise damaged(file, "is cut short, damaged or no Paddle program") from None
    try:
        # Paddle 3.0 numbers its files 1, and each minor release since has added one.
        reader = _Reader(spellings, (3, max(int(saved.get("base_code", {}).get("version", 1)) - 1, 0)))
        reader.program.ops = reader.block(main, [])
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError) as error:
        raise not_understood(file, "Paddle", error) from None
    reader.program.outputs = [reader.fetches[col] for col in sorted(reader.fetches)]
    return reader.program


class _Reader:
    def __init__(self, spellings: Mapping[str, Spelling], version: Version) -> None:
        self.program, self.spellings, self.version = PaddleProgram(), spellings, version
        # The number 0 is an operand that is left out.
        self.values: dict[int, Operand] = {0: ""}
        self.fetches: dict[int, str] = {}

    def block(self, region: Json, results: list[str]) -> list[Op]:
        """The ops of a region, which leave what it yields in `results`."""
        (block,) = region["blocks"]
        return [op for entry in block["ops"] for op in self._ops(entry, results)]

    def _ops(self, entry: Json, results: list[str]) -> list[Op]:
        if entry["#"] == "p":
            name = self._name(entry["O"], entry["A"][3])
            # The first flag says whether it is saved. The state of an RNN's dropout often is not.
            if entry.get("OA", [True])[0]:
                self.program.parameters.add(name)
            return []
        dialect, _, short = entry["#"].partition(".")
        kind = f"{DIALECTS.get(dialect, dialect)}.{short}"
        attrs = {_text(each["N"]): _attribute(each["AT"]) for each in entry.get("A", [])}
        operands = [self.values[each["%"]] for each in entry["I"]]
        if kind in ("pd_op.data", "pd_op.feed"):
            self.program.inputs.append(self._name(entry["O"][0], attrs["name"]))
            return []
        if kind == "pd_op.fetch":
            self.fetches[int(attrs["col"])] = _text(attrs["name"])
            return [_copy(operands, [attrs["name"]])]
        if kind == "cf.yield":
            return [_copy(operands, results)]
        if kind in ("builtin.combine", "builtin.split", "builtin.slice"):
            self._regroup(kind, _flat(operands), entry["O"], attrs)
            return []
        outputs = _flat([self._define(each) for each in entry["O"]])
        if kind in ("pd_op.if", "pd_op.while"):
            return self._control(kind, operands, outputs, entry["regions"])
        if kind.removesuffix("_") == "pd_op.rnn":
            del operands[RNN_DROPOUT_STATE:]
        spelling = self.spellings.get(kind.removesuffix("_"))
        if spelling and spelling.is_versioned:
            attrs["saved_by"] = self.version
        op = _bound(kind.removesuffix("_"), spelling, operands, outputs, attrs)
        if kind == op.type or op.type in KEEP_THEIR_INPUT:
            return [op]
        overwritten = operands[1 if op.type == "pd_op.assign_out" else 0]
        return [op, _copy([outputs[0]], _flat([overwritten]))]

    def _regroup(self, kind: str, members: list[str], results: list[Json], attrs: Json) -> None:
        """Lists of tensors are packed and unpacked here, and leave no node."""
        if kind == "builtin.combine":
            self.values[results[0]["%"]] = members
            return
        chosen = members if kind == "builtin.split" else [members[attrs["index"]]]
        for result, member in zip(results, chosen, strict=True):
            self.values[result["%"]] = member

    def _control(self, kind: str, operands: list[Operand], outputs: list[str], regions: list[Json]) -> list[Op]:
        name = next(iter(outputs), kind)
        if kind == "pd_op.if":
            blocks = [self.block(region, outputs) for region in regions if region["blocks"]]
            return [Op(name, kind, [], outputs, {}, {"condition": operands[0]}, blocks)]
        # A loop works on its results' variables, and has one more for its condition.
        carried = [f"{name}.condition", *outputs]
        for argument, output in zip(regions[0]["blocks"][0]["args"], outputs, strict=True):
            self.values[argument["#"]] = output
        loop = Op(name, kind, [], carried, {}, {"condition": carried[0]}, [self.block(regions[0], carried)])
        return [_copy(operands, carried), loop]

    def _define(self, result: Json) -> Operand:
        name = f"%{result['%']}"
        if result["TT"]["#"] != "0.t_vec":
            return self._name(result, name)
        members = [f"{name}.{position}" for position in range(len(result["TT"]["D"]))]
        self.values[result["%"]] = members
        return members

    def _name(self, result: Json, name: str) -> str:
        self.values[result["%"]] = _text(name)
        if result["TT"]["#"] == "0.t_dtensor":
            element, dims, *_ = result["TT"]["D"]
            self.program.tensors[name] = stated(DTYPES.get(element["#"].removeprefix("0.")), map(int, dims))
        return name


def _bound(kind: str, spelling: Spelling | None, operands: list[Operand], outputs: list[str], attrs: Json) -> Op:
    """The op with its operands under the names of its mapping's parameters, since only a slot can hold a list."""
    op = Op(next(iter(outputs), kind.removeprefix(PIR_PREFIX)), kind, [], outputs, attrs)
    if spelling is None:
        op.inputs = _flat(operands)
        return op
    parameters = [name for name in spelling.operands if name not in attrs]
    parameters += map(str, range(len(parameters), len(operands)))
    op.slots = {parameter: operand for parameter, operand in zip(parameters, operands, strict=False) if operand}
    op.attrs = {spelling.renames.get(name, name): value for name, value in attrs.items()}
    return op


def _copy(operands: list[Operand], outputs: list[str]) -> Op:
    inputs = _flat(operands)
    if len(inputs) != len(outputs):
        raise ValueError(outputs)
    return Op(COPY, COPY, inputs, outputs)


def _attribute(attribute: Json) -> Any:
    if "VD" in attribute:  # JSON has no infinity and no NaN.
        return float(attribute["VD"])
    kind, value = attribute["#"].partition(".")[2], attribute.get("D")
    if kind == "a_array":
        return [_attribute(each) for each in value or ()]
    if kind == "a_scalar":
        return attribute["D"][1]
    return None if kind == "a_dtype" and str(value).startswith("Undefined") else value


def _flat(operands: list[Operand]) -> list[str]:
    return [name for operand in operands for name in ([operand] if isinstance(operand, str) else operand)]


def _text(name: Any) -> str:
    """Raises for what is no text, half of a surrogate pair included."""
    return str.encode(name).decode()
