"""Register ATen's operators with their traits, and call them as PyTorch calls an operator."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from inspect import Signature, signature
from typing import Any

from opforge.errors import InputError
from opforge.plugin import DTYPES, FLOATS, Function
from ops.library.onnx import unsupported
from workers.converters.common.translation import Translator
from workers.converters.pytorch.operands import widened
from workers.converters.pytorch.program import Argument, Meta, Node, Ref, map_refs
from workers.converters.tensorflow.complex_numbers import PART_DTYPES, Complex
from workers.graph.builder import Value
from workers.graph.origins import SourceNode
from workers.graph.types import TensorType
from workers.registry import registry

# Where and how a result is stored, which changes no value. The file states its dtype too.
STORAGE_ARGUMENTS = frozenset(["device", "dtype", "layout", "memory_format", "non_blocking", "pin_memory"])

# Given a node, its first operand and its result, whether the two share their storage.
ViewRule = Callable[[Node, Meta, Meta], bool]


def always(node: Node, x: Meta, result: Meta) -> bool:
    return True


def unless_strides_forbid(node: Node, x: Meta, result: Meta) -> bool:
    """A reshape's copy is contiguous, and its view is so only if its operand is."""
    return x.layout.is_contiguous == result.layout.is_contiguous


def if_unchanged(node: Node, x: Meta, result: Meta) -> bool:
    return not node.value_of("copy") and (x.dtype, x.device, x.strides) == (result.dtype, result.device, result.strides)


@dataclass(eq=False)
class AtenNode(SourceNode):
    """`inputs` and `attrs` are its arguments as the mapping of a user or a plugin takes them."""

    arguments: Sequence[Argument] = field(default=(), kw_only=True)
    results: Sequence[Meta | None] = field(default=(), kw_only=True)
    # Its operands that are symbolic numbers, and no tensors.
    numbers: frozenset[str] = field(default=frozenset(), kw_only=True)
    # What about it is not supported, where only the graph around it shows that.
    lack: str = field(default="", kw_only=True)


@dataclass(frozen=True)
class Operator:
    """Each result is cast to its stated dtype. A function may name `result`, the first one's type, and `output_count`.

    `view` says when the results are views of the first operand. With `casts`, that operand and the other floats come
    in the result's dtype, which is how autocast and a `dtype` argument show. `widens` is the same, but with float32
    for the 16-bit floats. One that `moves` elements and computes nothing takes complex numbers a part at a time.
    """

    function: Callable[..., Any]
    view: ViewRule | None = None
    casts: bool = False
    widens: bool = False
    moves: bool = False
    takes_complex: bool = False

    @cached_property
    def _signature(self) -> Signature:
        return signature(self.function)

    def __call__(self, g: Translator, /, *operands: Any, node: AtenNode, **_: Any) -> list[Any]:
        if node.lack:
            raise unsupported(node.lack)
        if any(isinstance(each, Value) and each.dtype is None for each in operands):  # Behind a refused node.
            return [g.tensor(TensorType()) for _ in node.outputs]
        for meta in (meta for meta in node.results if meta and meta.dtype not in (*DTYPES, *PART_DTYPES)):
            raise unsupported(f"the dtype {meta.dtype}")
        values = {name: _operand(g, x, name in node.numbers) for name, x in zip(node.inputs, operands, strict=True)}
        first = next(filter(None, node.results)).type
        if first.dtype in PART_DTYPES or any(isinstance(each, Complex) for each in values.values()):
            results = self._on_complex(g, node, values, first)
        else:
            results = self._apply(g, node, values, first)
        return [_as_stated(g, y, meta) for y, meta in zip(results, node.results, strict=False)]

    def _on_complex(self, g: Translator, node: AtenNode, values: dict[str, Any], result: TensorType) -> list[Any]:
        if own := COMPLEX_OPERATORS.get(node.type, self if self.takes_complex else None):
            return own._apply(g, node, values, result)
        operands = [x for x in values.values() if isinstance(x, Complex) or getattr(x, "dtype", None) in FLOATS]
        if not (self.moves and result.dtype in PART_DTYPES and all(isinstance(x, Complex) for x in operands)):
            raise unsupported("this node type on complex numbers")
        result = replace(result, dtype=PART_DTYPES[result.dtype])
        parts = [
            {n: getattr(x, p) if isinstance(x, Complex) else x for n, x in values.items()} for p in ("real", "imag")
        ]
        return list(map(Complex, *(self._apply(g, node, each, result) for each in parts)))

    def _apply(self, g: Translator, node: AtenNode, values: dict[str, Any], result: TensorType) -> list[Any]:
        def operand(ref: Ref) -> Any:
            x = values[ref.name]
            if (self.casts or self.widens) and isinstance(x, Value) and (x.dtype in FLOATS or ref.name == first):
                return g.cast(x, widened(result.dtype) if self.widens else result.dtype)
            return x

        first = next((name for name in node.inputs if name and name not in node.numbers), None)
        args = [map_refs(each.value, operand) for each in node.arguments if not each.is_keyword]
        keywords = (each for each in node.arguments if each.is_keyword and each.name not in STORAGE_ARGUMENTS)
        kwargs = {each.name: map_refs(each.value, operand) for each in keywords}
        context = {"result": result, "output_count": len(node.outputs)}
        kwargs |= {name: each for name, each in context.items() if name in self._signature.parameters}
        try:
            self._signature.bind(g, *args, **kwargs)
        except TypeError as error:
            raise unsupported(f"this form of it ({error})") from None
        results = self.function(g, *args, **kwargs)
        return list(results) if isinstance(results, list | tuple) else [results]


OPERATORS: dict[str, Operator] = {}
# Those that differ for complex operands or results.
COMPLEX_OPERATORS: dict[str, Operator] = {}


def maps(names: str, namespace: str = "aten", **traits: Any) -> Callable[[Function], Function]:
    """Each name has its overload, unless that is `default`. The in-place forms follow from these."""

    def register(function: Function) -> Function:
        for node_type in (f"{namespace}.{name}" for name in names.split()):
            OPERATORS[node_type] = registry.maps("pytorch", node_type)(Operator(function, **traits))
        return function

    return register


def _operand(g: Translator, x: Any, is_number: bool) -> Any:
    if not isinstance(x, Value) or x.value is None:
        return x
    if x.dtype in PART_DTYPES:
        return Complex(g.constant(x.value.real), g.constant(x.value.imag))
    return x.value.item() if is_number else x


def _as_stated(g: Translator, y: Any, meta: Meta | None) -> Any:
    """The file knows sizes that inference loses, and a size that differs from the file's would be a wrong answer."""
    if y is None or meta is None:
        return None
    if isinstance(y, Complex):
        return Complex(
            *(_as_stated(g, part, replace(meta, dtype=PART_DTYPES[meta.dtype])) for part in (y.real, y.imag))
        )
    y, stated = g.cast(y, meta.dtype) if isinstance(y, Value) else g.constant(y, meta.dtype), meta.type
    y.shape = TensorType(y.dtype, y.shape).completed_by(stated).shape
    if y.rank != len(meta.sizes) or any(
        n not in (None, size) for n, size in zip(stated.shape or (), y.dims, strict=True)
    ):
        problem = f"the file says that it gives the shape {stated.shape}, and its operands give {y.shape}"
        raise InputError("bad_shape", f"{problem}; keep the shapes that the model was exported with")
    return y
