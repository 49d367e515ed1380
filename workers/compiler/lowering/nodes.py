"""Lower ONNX nodes to calls. Sizes are numbers or symbolic on the way, so their arithmetic folds away."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
import onnx

from opforge.errors import InputError
from opforge.graph import Call, Graph, Tensor
from opforge.plugin import DTYPES, Definition, Registry
from opforge.specs import DEFAULT_DYNAMIC_SIZE, Limits
from ops.catalogue import FOLDED_ONNX_OPS
from ops.ir.dimensions import Dim, SymbolicDim, is_static, most
from ops.ir.size_scope import OUT_OF_RANGE
from ops.ir.sizes import is_dynamic
from ops.library.calls import Widened, call_with_requirements, check_size
from ops.library.dequantized import with_integers
from ops.library.onnx import unsupported
from ops.library.signatures import node_context
from ops.library.sizes import REQUIRE
from ops.paging import spilled
from ops.requests import DEFAULT_OPSET
from workers.compiler.lowering.deciders import deciding_operands, sources_of
from workers.compiler.lowering.decomposition import decomposition_for
from workers.compiler.lowering.float16 import Float16Promotion
from workers.compiler.lowering.numbers import Numbers
from workers.graph.bfloat16 import BFLOAT16, FLOAT32
from workers.graph.choices import cannot_miss
from workers.graph.custom.uses import DOMAIN as CUSTOM_DOMAIN
from workers.graph.folding import SHAPE_READERS, can_fold, fold_operands, infer, is_standard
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
        # Whether a tensor may pass the limit, since it may never be stored. A later pass then checks those that are.
        self.defers_sizes = False
        # The inputs that a context keeps, whose next values must have their shapes.
        self.state: Collection[Tensor] = ()
        # For each random node, its uses.
        self.draws = defaultdict[str, Iterator[int]](count)
        # What the calls so far have checked.
        self._required: dict[Dim, int] = {}
        self._serials, self._applied = count(), 0

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """If it fails, nothing is left of what was built inside."""
        go_back = self._checkpoint()
        try:
            yield
        except Exception:
            go_back()
            raise

    @contextmanager
    def block(self, *pass_number: Tensor) -> Iterator[list[Call]]:
        """What is built inside goes to the list, and later calls read none of it."""
        go_back = self._checkpoint()
        calls, outer, self.pass_numbers = list[Call](), self.pass_numbers, [*self.pass_numbers, *pass_number]
        try:
            yield calls
        finally:
            self.pass_numbers = outer
            calls += go_back()

    def _checkpoint(self) -> Callable[[], list[Call]]:
        """A function that undoes all that is built from now on, and gives its calls."""
        caches: list[dict[Any, Any]] = [self._required, *self.float16.caches]
        first, copies = len(self.calls), list(map(dict, caches))

        def go_back() -> list[Call]:
            for cache, before in zip(caches, copies, strict=True):
                cache.clear()
                cache.update(before)
            calls, self.calls[first:] = self.calls[first:], []
            return calls

        return go_back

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
            if call.definition is REQUIRE:
                raise NotConstant("the data decide both a size and whether it is needed", self.sources_of([flag]))
            inputs = list(call.inputs)
            for position, x in enumerate(inputs):
                # The other hazards are those of sizes, which hold here, and an integer divided by 0 gives 0.
                is_index = call.definition.fails_on.get(position) == "bad_index"
                if x and is_index and not cannot_miss(call.definition.name, call.inputs, call.attrs):
                    inputs[position] = self.Where(flag, *((x, 0) if holds else (0, x)))
            self.calls.append(replace(call, inputs=tuple(inputs)))

    def sources_of(self, operands: Sequence[Any]) -> list[str]:
        return sources_of(operands, self.calls)

    def ops(self, op_type: str, output_count: int, /, *operands: Any, **attrs: Any) -> list[Tensor]:
        """An operand may also be a symbolic size, or a list with some."""
        inputs = self.inputs_of(op_type, [self.numbers.tensor(x) if _has_sizes(x) else x for x in operands])
        names = ["" if each is None else f"input_{position}" for position, each in enumerate(inputs)]
        outputs = [self.new_name() for _ in range(output_count)]
        return self.apply(self.node_of(op_type, names, outputs, attrs), inputs, {}, DEFAULT_OPSET)

    def new_name(self) -> str:
        return f"{self.node_name}#{next(self._serials)}"

    def constant(self, value: Any, dtype: str | None = None) -> Tensor:
        return Tensor.constant(self.new_name(), np.asarray(value, dtype))

    def tensor(self, shape: tuple[Dim, ...], dtype: str) -> Tensor:
        return Tensor(self.new_name(), shape, dtype)

    def require(self, holds: Dim, code: int = OUT_OF_RANGE) -> bool:
        """Whether a truth of sizes can hold. If only a run can tell, it fails here unless it does."""
        if isinstance(holds, SymbolicDim) and holds not in self._required:
            self._required[holds] = code
            attrs = {"holds": holds, "code": code}
            self.calls.append(Call(self.node_name, REQUIRE, (), attrs, (self.tensor((), "int64"),)))
        return bool(holds)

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
        if node.op_type == "Cast" and _is_bfloat16_constant(inputs[0]) and attributes(node).get("to") == FLOAT32:
            return [Widened.of(inputs[0])]
        if node.domain == CUSTOM_DOMAIN:
            with self.float16.turned_off():  # A custom op rounds each result, as NumPy does.
                return self.lower(node, inputs, scope, opset)
        return (self.float16 if self.float16.applies_to(node, inputs) else self).lower(node, inputs, scope, opset)

    def lower(self, node: onnx.NodeProto, inputs: Sequence[Any], scope: Scope, opset: int) -> list[Any]:
        """A node, in the dtypes that its inputs have."""
        if decompose := decomposition_for(self.registry, node, inputs, opset):
            return decompose(self, node, inputs, scope, opset)
        return self.as_defined(node, inputs, opset)

    def as_defined(self, node: onnx.NodeProto, inputs: Sequence[Any], opset: int) -> list[Any]:
        """Folded, or as a call of its op's definition."""
        return self.numbers.follow(node, inputs, self._as_defined(node, inputs, opset), opset)

    def _as_defined(self, node: onnx.NodeProto, inputs: Sequence[Any], opset: int) -> list[Any]:
        if not is_standard(node):
            raise unsupported("this node type")
        if node.op_type == "CastLike" and inputs[1:] and isinstance(inputs[1], Tensor) and inputs[1].dtype in DTYPES:
            # Only its dtype counts, so it neither stays alive nor keeps a constant from being folded.
            inputs = [inputs[0], self.constant(0, inputs[1].dtype)]
        # This also shows an oversized result before it is made.
        outputs = list(map(static_tensor, node.output, infer(node, inputs, opset)))
        # A weight may be as large as its upload, and so may its transpose or its cast.
        largest = max((each.size for each in inputs if each), default=0) if can_fold(node, inputs) else -1
        folds = can_fold(node, inputs) and not self._outgrows(node, inputs, outputs)
        for tensor in (each for each in outputs if each and most(each.size) > most(largest)):
            if folds or not self.defers_sizes:
                check_size(tensor, f'tensor "{tensor.name}"', self.limits)
        if folds:
            results = fold_operands(node, inputs, opset)
            folded = [Tensor.constant(name, spilled(results[name])) if name else None for name in node.output]
            return [each and with_integers(each, node.op_type, inputs, attributes(node)) for each in folded]
        if node.op_type in SHAPE_READERS:
            span = attributes(node)
            sizes = inputs[0].shape[span.get("start") : span.get("end")]
            return [self.numbers.tensor(sizes if node.op_type == "Shape" else math.prod(sizes), name=node.output[0])]
        if found := self.numbers.fold(node, inputs, outputs, opset):
            return found
        if node.op_type in FOLDED_ONNX_OPS:
            raise InputError("not_constant", "its inputs must be constants in a native build; give each a value")
        if not self.registry.knows(f"onnx.{node.op_type}"):
            raise unsupported("this node type")
        name, attrs = _own_op(f"onnx.{node.op_type}", inputs, attributes(node))
        attrs |= node_context(self.registry.definition(name), node, opset)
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
        definition = self.registry.definition(op)
        inputs = [self.numbers.as_sizes(x) if x and at in definition.sizing else x for at, x in enumerate(inputs)]
        return self.add_call(definition, inputs, attrs, names)

    def add_call(
        self, definition: Definition, inputs: Inputs, attrs: Mapping[str, Any], names: Sequence[str]
    ) -> list[Tensor]:
        call, requirements = call_with_requirements(self.node_name, definition, inputs, attrs, names)
        for holds, code in requirements.items():
            self.require(holds, code)
        for tensor in () if self.defers_sizes else call.outputs:
            check_size(tensor, f'tensor "{tensor.name}"', self.limits)
        self.calls.append(call)
        return list(call.outputs)

    def _call_in_float32(self, op: str, inputs: Inputs, attrs: Mapping[str, Any], names: Sequence[str]) -> list[Tensor]:
        wide = [self.op("Cast", x, to=FLOAT32) if x and x.dtype == "bfloat16" else x for x in inputs]
        return [
            self.call("onnx.Cast", [y], {"to": BFLOAT16}, [y.name])[0] if y.dtype == "float32" else y
            for y in self.call(op, wide, attrs, names)
        ]


def _has_sizes(operand: Any) -> bool:
    return not is_static(*(operand if isinstance(operand, list | tuple) else [operand]))


def _is_bfloat16_constant(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype == "bfloat16" and x.value is not None


def relowered(graph: Graph, lowering: Lowering) -> Graph:
    """For the graph of an op spec, in which no call reads another: with casts for bfloat16, and checks of its sizes."""
    made: dict[Tensor, Tensor] = {}
    for call in graph.calls:
        if is_dynamic(call) or any(each and each.dtype == "bfloat16" for each in call.inputs):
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
