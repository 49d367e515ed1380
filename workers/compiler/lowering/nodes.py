"""Lower ONNX nodes to calls. Shapes are static or bounded on the way, so their arithmetic folds away."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
import onnx

from opforge.errors import InputError
from opforge.graph import Call, Graph, Tensor
from opforge.plugin import DTYPES, Registry
from opforge.specs import DEFAULT_DYNAMIC_SIZE, Limits
from ops.ir.dimensions import SymbolicDim
from ops.library.calls import Widened, check_size, make_call
from ops.library.dequantized import with_integers
from ops.library.onnx import unsupported
from ops.library.signatures import parameters
from ops.plugins import FOLDED_ONNX_OPS
from ops.requests import DEFAULT_OPSET
from workers.compiler.lowering.bounded.numbers import Numbers
from workers.compiler.lowering.deciders import deciding_operands, sources_of
from workers.compiler.lowering.decomposition import decomposition_for
from workers.compiler.lowering.float16 import Float16Promotion
from workers.compiler.lowering.shape_rules import Site, rule_for
from workers.graph.bfloat16 import BFLOAT16, FLOAT32
from workers.graph.choices import cannot_miss
from workers.graph.custom.uses import DOMAIN as CUSTOM_DOMAIN
from workers.graph.folding import can_fold, fold_operands, infer, is_standard
from workers.graph.model import attributes
from workers.graph.node_count import check_node_count
from workers.graph.op_builder import OpBuilder
from workers.graph.refusals import NotConstant
from workers.graph.types import TensorType

Inputs = Sequence[Tensor | None]
# Tensors by name. A decomposition may keep other things there, such as a sequence.
Scope = MutableMapping[str, Any]

# A constant may be as large as its operands, or all the model's weights, or this. A larger one is computed in each run.
FOLDED_ELEMENTS = 2**18
# Together, those that outgrow their operands by more than a small table may be this many times as large.
GROWN_CONSTANTS, SMALL_TABLE = 4, 2**12
# Every other op computes in float32, between two of these.
BFLOAT16_READERS = ("onnx.BitCast", "onnx.Cast", "onnx.CastLike")


class Lowering(OpBuilder[Tensor]):
    """Decompositions build on `op` and `run`."""

    def __init__(self, registry: Registry, limits: Limits, promotes_float16: bool = False) -> None:
        self.registry, self.limits = registry, limits
        self.calls: list[Call] = []
        # The model's node that the calls belong to.
        self.node_name = ""
        self.numbers = Numbers(self)
        self.most_folded: float = FOLDED_ELEMENTS
        self.left_unfolded, self._grown = False, 0
        self.float16 = Float16Promotion(self, promotes_float16)
        # Whether branches and loops may stay so, and the numbers of the passes of the loops that are being built.
        self.has_jumps, self.max_dynamic_size, self.pass_numbers = False, DEFAULT_DYNAMIC_SIZE, list[Tensor]()
        self.has_jumped, self.prefers_unrolling = False, False
        # For each random node, its uses.
        self.draws = defaultdict[str, Iterator[int]](count)
        self._serials, self._applied = count(), 0

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """If it fails, nothing is left of what was built inside."""
        first, caches = len(self.calls), [(each, dict(each)) for each in self._caches()]
        try:
            yield
        except Exception:
            self._go_back(first, caches)
            raise

    @contextmanager
    def block(self, *pass_number: Tensor) -> Iterator[list[Call]]:
        """What is built inside goes to the list, and later calls read none of it."""
        first, caches = len(self.calls), [(each, dict(each)) for each in self._caches()]
        calls, outer, self.pass_numbers = list[Call](), self.pass_numbers, [*self.pass_numbers, *pass_number]
        try:
            yield calls
        finally:
            calls += self.calls[first:]
            self.pass_numbers = outer
            self._go_back(first, caches)

    def _caches(self) -> list[dict[Any, Tensor]]:
        return [self.numbers.scalars, *self.float16.caches]

    def _go_back(self, first: int, caches: list[tuple[dict[Any, Tensor], dict[Any, Tensor]]]) -> None:
        del self.calls[first:]
        for cache, before in caches:
            cache.clear()
            cache.update(before)

    @contextmanager
    def only_if(self, guard: tuple[Tensor, bool]) -> Iterator[None]:
        """What is built inside always runs, but unless the flag has that value, its indices are 0 and cannot fail."""
        (flag, holds), first, had_jumps = guard, len(self.calls), self.has_jumps
        # A loop might never end on the side that is not taken.
        self.has_jumps &= flag.value is not None
        try:
            yield
        finally:
            self.has_jumps = had_jumps
        if flag.value is not None:
            return
        calls, self.calls[first:] = self.calls[first:], []
        for call in calls:
            inputs = list(call.inputs)
            for position, x in enumerate(inputs):
                # The other hazards are those of sizes, which are static here, and an integer divided by 0 gives 0.
                is_index = call.definition.fails_on.get(position) == "bad_index"
                if x and is_index and not cannot_miss(call.definition.name, call.inputs, call.attrs):
                    inputs[position] = self.Where(flag, *((x, 0) if holds else (0, x)))
            self.calls.append(replace(call, inputs=tuple(inputs)))

    def sources_of(self, operands: Sequence[Any]) -> list[str]:
        return sources_of(operands, self.calls)

    def ops(self, op_type: str, output_count: int, /, *operands: Any, **attrs: Any) -> list[Tensor]:
        """An operand may also be a symbolic dimension."""
        inputs = self.inputs_of(
            op_type, [self.numbers.scalar(x) if isinstance(x, SymbolicDim) else x for x in operands]
        )
        names = ["" if each is None else f"input_{position}" for position, each in enumerate(inputs)]
        outputs = [f"{self.node_name}#{next(self._serials)}" for _ in range(output_count)]
        return self.apply(self.node_of(op_type, names, outputs, attrs), inputs, {}, DEFAULT_OPSET)

    def constant(self, value: Any, dtype: str | None = None) -> Tensor:
        return Tensor.constant(f"{self.node_name}#{next(self._serials)}", np.asarray(value, dtype))

    def tensor(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        return Tensor(f"{self.node_name}#{next(self._serials)}", shape, dtype)

    def run(self, nodes: Sequence[onnx.NodeProto], scope: Scope, opset: int) -> None:
        """Add the outputs of a subgraph's or a function's nodes to its scope."""
        for node in nodes:
            results = self.apply(node, [scope[name] if name else None for name in node.input], scope, opset)
            scope.update({name: result for name, result in zip(node.output, results, strict=False) if name})

    def check_node_count(self) -> None:
        check_node_count(self._applied, self.limits, "once unrolled")

    def apply(self, node: onnx.NodeProto, inputs: Sequence[Any], scope: Scope, opset: int) -> list[Any]:
        self._applied += 1
        self.check_node_count()
        try:
            return self._apply(node, inputs, scope, opset)
        except InputError as error:
            if error.code != "not_constant" or isinstance(error, NotConstant):
                raise
            operands = deciding_operands(node, inputs, error.message, opset)
            raise NotConstant(error.message, self.sources_of(operands)) from None

    def _apply(self, node: onnx.NodeProto, inputs: Sequence[Any], scope: Scope, opset: int) -> list[Any]:
        if rule := rule_for(node, inputs):
            infer(node, inputs, opset)
            result = rule(Site(self, node, opset), *inputs, **attributes(node))
            return self.numbers.follow(node, inputs, result if isinstance(result, list) else [result], opset)
        if node.op_type == "Cast" and _is_bfloat16_constant(inputs[0]) and attributes(node).get("to") == FLOAT32:
            return [Widened.of(inputs[0])]
        if node.domain == CUSTOM_DOMAIN:
            with self.float16.turned_off():  # A custom op rounds each result, as NumPy does.
                return self.lower(node, inputs, scope, opset)
        return (self.float16 if self.float16.applies_to(node, inputs) else self).lower(node, inputs, scope, opset)

    def lower(self, node: onnx.NodeProto, inputs: Sequence[Any], scope: Scope, opset: int) -> list[Any]:
        """A node of static shapes, in the dtypes that its inputs have."""
        if decompose := decomposition_for(self.registry, node, inputs, opset):
            return decompose(self, node, inputs, scope, opset)
        return self.numbers.follow(node, inputs, self._static(node, inputs, opset), opset)

    def _static(self, node: onnx.NodeProto, inputs: Sequence[Any], opset: int) -> list[Any]:
        if not is_standard(node):
            raise unsupported("this node type")
        # This also shows an oversized result before it is made.
        outputs = list(map(static_tensor, node.output, infer(node, inputs, opset)))
        for tensor in filter(None, outputs):
            check_size(tensor, f'tensor "{tensor.name}"', self.limits)
        if can_fold(node, inputs) and not self._outgrows(node, inputs, outputs):
            results = fold_operands(node, inputs, opset)
            folded = [Tensor.constant(name, results[name]) if name else None for name in node.output]
            return [each and with_integers(each, node.op_type, inputs, attributes(node)) for each in folded]
        if node.op_type in FOLDED_ONNX_OPS:
            raise InputError("not_constant", "its inputs must be constants in a native build; give each a value")
        if not self.registry.knows(f"onnx.{node.op_type}"):
            raise unsupported("this node type")
        name, attrs = _own_op(f"onnx.{node.op_type}", inputs, attributes(node))
        context = {"opset": opset, "output_count": len(node.output)}
        attrs |= {p.name: context[p.name] for p in parameters(self.registry.definition(name)) if p.name in context}
        return self.call(name, inputs, attrs, node.output)

    def _outgrows(self, node: onnx.NodeProto, inputs: Inputs, outputs: Inputs) -> bool:
        """Whether the results would swell the library, and it can compute them."""
        operands = set(filter(None, inputs))
        given, made = (sum(each.size for each in side if each) for side in (operands, outputs))
        grown = self._grown + made * (made > given + SMALL_TABLE)
        can_run = self.registry.knows(f"onnx.{node.op_type}") and all(each.dtype in DTYPES for each in operands)
        outgrows = (
            can_run and grown > self._grown and (made > self.most_folded or grown > GROWN_CONSTANTS * self.most_folded)
        )
        self._grown = self._grown if outgrows else grown
        self.left_unfolded |= outgrows
        return outgrows

    def call(self, op: str, inputs: Inputs, attrs: Mapping[str, Any], names: Sequence[str]) -> list[Tensor]:
        """An op of the registry."""
        check_dtypes(inputs)
        if op not in BFLOAT16_READERS and any(each and each.dtype == "bfloat16" for each in inputs):
            return self._call_in_float32(op, inputs, attrs, names)
        call = make_call(self.node_name, self.registry.definition(op), inputs, attrs, names)
        for tensor in call.outputs:
            check_size(tensor, f'tensor "{tensor.name}"', self.limits)
        self.calls.append(call)
        return list(call.outputs)

    def _call_in_float32(self, op: str, inputs: Inputs, attrs: Mapping[str, Any], names: Sequence[str]) -> list[Tensor]:
        wide = [self.op("Cast", x, to=FLOAT32) if x and x.dtype == "bfloat16" else x for x in inputs]
        return [
            self.call("onnx.Cast", [y], {"to": BFLOAT16}, [y.name])[0] if y.dtype == "float32" else y
            for y in self.call(op, wide, attrs, names)
        ]


def _is_bfloat16_constant(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype == "bfloat16" and x.value is not None


def with_bfloat16_casts(graph: Graph, lowering: Lowering) -> Graph:
    """For the graph of an op spec, in which no call reads another."""
    made: dict[Tensor, Tensor] = {}
    for call in graph.calls:
        if any(each and each.dtype == "bfloat16" for each in call.inputs):
            lowering.node_name, names = call.name, [each.name for each in call.outputs]
            made |= zip(call.outputs, lowering.call(call.definition.name, call.inputs, call.attrs, names), strict=True)
        else:
            lowering.calls.append(call)
    return Graph(graph.inputs, tuple(lowering.calls), tuple(made.get(each, each) for each in graph.outputs))


def static_tensor(name: str, tensor: TensorType) -> Tensor | None:
    if tensor.dtype not in DTYPES or tensor.shape is None or None in tensor.shape:
        return None
    return Tensor(name, tuple(size or 0 for size in tensor.shape), tensor.dtype)


def check_dtypes(tensors: Inputs) -> None:
    for tensor in tensors:
        if tensor and tensor.dtype not in DTYPES:
            raise unsupported(f'the dtype {tensor.dtype} of "{tensor.name}"')


def _own_op(name: str, sources: Inputs, attrs: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Where a node means one of our own ops, it becomes that op and so gets its kernels."""
    if name == "onnx.Concat":
        return "caffe.concat", attrs
    if name == "onnx.Mod":
        return "truncatemod" if attrs.get("fmod") else "mod", {}
    if len(sources) == 2 and sources[0] and sources[1] and sources[0].dtype == sources[1].dtype:
        if name == "onnx.MatMul" and min(len(sources[0].shape), len(sources[1].shape)) >= 2:
            return "batch_matmul", {"adj_x": False, "adj_y": False}
        return {"onnx.Max": "maximum", "onnx.Min": "minimum", "onnx.Pow": "pow"}.get(name, name), attrs
    return name, attrs
