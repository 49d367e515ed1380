"""The graphs of an exported program, from their JSON."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from workers.converters.pytorch.symbols import Expression, Size
from workers.graph.types import TensorType

DTYPES = dict(enumerate(["uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"], 1))
DTYPES |= {9: "complex32", 10: "complex64", 11: "complex128", 12: "bool", 13: "bfloat16", 28: "uint16"}
DTYPES |= {29: "float8_e4m3fn", 30: "float8_e5m2", 31: "float8_e4m3fnuz", 32: "float8_e5m2fnuz", 33: "float8_e8m0fnu"}
DTYPES |= {34: "uint32", 35: "uint64"}
NUMBER_DTYPES = {"sym_int_values": "int64", "sym_float_values": "float64", "sym_bool_values": "bool"}
STRIDED, KEYWORD = 7, 2
# To tell a tensor's layout, this stands for each size that the data decides.
SOME_SIZE = 64


@dataclass(frozen=True)
class Ref:
    """An argument that the graph computes: a tensor, or a symbolic number."""

    name: str


@dataclass(frozen=True)
class Layout:
    """Where a tensor lies in its storage, at the example's sizes."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def order(self) -> list[int]:
        """The axes, from the outermost in memory."""
        return sorted(range(len(self.sizes)), key=lambda axis: -self.strides[axis])

    def is_dense_in(self, order: Sequence[int]) -> bool:
        sizes = [self.sizes[axis] for axis in order]
        fits = (
            n == 1 or self.strides[axis] == math.prod(sizes[at + 1 :])
            for at, (axis, n) in enumerate(zip(order, sizes, strict=True))
        )
        return 0 in sizes or all(fits)

    @property
    def is_contiguous(self) -> bool:
        return self.is_dense_in(range(len(self.sizes)))


@dataclass(frozen=True)
class Meta:
    """What the file says of a tensor. A symbolic number is a scalar."""

    dtype: str
    sizes: tuple[Size, ...] = ()
    strides: tuple[Size, ...] = ()
    offset: Size = 0
    device: str = ""
    is_number: bool = False

    @property
    def type(self) -> TensorType:
        return TensorType(self.dtype, tuple(size if isinstance(size, int) else None for size in self.sizes))

    @property
    def layout(self) -> Layout:
        expressions = [each for each in (*self.sizes, *self.strides) if isinstance(each, Expression)]
        values = {each: each.hint for each in expressions if each.hint is not None}
        if len(values) < len(set(expressions)):
            values = {each: each.at(dict.fromkeys(each.symbols, SOME_SIZE)) for each in expressions}
        return Layout(*(tuple(n if isinstance(n, int) else values[n] for n in x) for x in (self.sizes, self.strides)))


@dataclass(frozen=True)
class Argument:
    name: str
    value: Any
    is_keyword: bool = False


@dataclass(frozen=True)
class Node:
    """An output that is absent, or a plain number, is ""."""

    name: str
    type: str
    arguments: Sequence[Argument]
    outputs: Sequence[str]

    def value_of(self, name: str, default: Any = None) -> Any:
        return next((each.value for each in self.arguments if each.name == name), default)


@dataclass(frozen=True)
class Graph:
    """Its inputs and outputs are a `Ref`, or a constant."""

    inputs: Sequence[Any]
    nodes: Sequence[Node]
    outputs: Sequence[Any]
    metas: Mapping[str, Meta]


def refs_in(value: Any) -> Iterator[Ref]:
    if isinstance(value, list):
        for each in value:
            yield from refs_in(each)
    elif isinstance(value, Ref):
        yield value


def map_refs(value: Any, function: Callable[[Ref], Any]) -> Any:
    if isinstance(value, list):
        return [map_refs(each, function) for each in value]
    return function(value) if isinstance(value, Ref) else value


def read_graph(fields: Mapping[str, Any]) -> Graph:
    metas = {name: read_meta(each) for name, each in fields["tensor_values"].items()}
    metas |= {name: Meta(dtype, is_number=True) for key, dtype in NUMBER_DTYPES.items() for name in fields.get(key, ())}
    inputs, outputs = (list(map(read_argument, fields[side])) for side in ("inputs", "outputs"))
    return Graph(inputs, list(map(_node, fields["nodes"])), outputs, metas)


def read_meta(fields: Mapping[str, Any]) -> Meta:
    dtype = DTYPES[fields["dtype"]] if fields["layout"] == STRIDED else f"sparse {DTYPES[fields['dtype']]}"
    sizes, strides = (tuple(map(_size, fields[key])) for key in ("sizes", "strides"))
    return Meta(dtype, sizes, strides, _size(fields["storage_offset"]), _device(fields["device"]))


def _size(fields: Mapping[str, Any]) -> Size:
    if "as_int" in fields:
        return int(fields["as_int"])
    hint = fields["as_expr"].get("hint")
    return Expression(str(fields["as_expr"]["expr_str"]), int(hint["as_int"]) if hint else None)


def _device(fields: Mapping[str, Any]) -> str:
    return f"{fields['type']}:{fields.get('index') or 0}"


def _node(fields: Mapping[str, Any]) -> Node:
    node_type = fields["target"].removeprefix("torch.ops.").removesuffix(".default")
    arguments = [Argument(str(x["name"]), read_argument(x["arg"]), x.get("kind") == KEYWORD) for x in fields["inputs"]]
    results = [each for x in map(read_argument, fields["outputs"]) for each in (x if isinstance(x, list) else [x])]
    outputs = [each.name if isinstance(each, Ref) else "" for each in results]
    return Node(str(fields.get("name") or next(filter(None, outputs), node_type)), node_type, arguments, outputs)


def read_argument(fields: Mapping[str, Any]) -> Any:
    ((kind, value),) = fields.items()
    return ARGUMENTS[kind.removeprefix("as_")](value)


def _ref(fields: Mapping[str, Any]) -> Ref:
    return Ref(str(fields["name"]))


def _each(read: Callable[[Any], Any]) -> Callable[[Any], list[Any]]:
    return lambda items: list(map(read, items))


ARGUMENTS: dict[str, Callable[[Any], Any]] = {"int": int, "float": float, "bool": bool, "string": str, "tensor": _ref}
ARGUMENTS |= dict.fromkeys(("sym_int", "sym_float", "sym_bool", "optional_tensor"), read_argument)
ARGUMENTS |= {f"{kind}s": _each(read) for kind, read in ARGUMENTS.items()}
ARGUMENTS |= {
    "none": lambda _: None,
    "name": lambda name: Ref(str(name)),
    "scalar_type": DTYPES.__getitem__,
    "device": _device,
    "layout": int,
    "memory_format": int,
    "operator": str,
    "custom_obj": _ref,
    "complex": lambda fields: complex(float(fields["real"]), float(fields["imag"])),
    "graph": lambda fields: read_graph(fields["graph"]),
    "nested_tensors": _each(_each(_ref)),
    "int_lists": _each(_each(int)),
    "float_lists": _each(_each(float)),
    "string_to_argument": lambda fields: [[key, read_argument(each)] for key, each in fields.items()],
}
