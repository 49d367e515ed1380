"""Run a function on tensors that have shapes and no values, and keep the operations that its results need."""

import ast
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from typing import Any

from opforge.dtypes import DType
from opforge.errors import InputError
from opforge.graph import Tensor
from opforge.plugin import DTYPES, Registry
from opforge.specs import MAX_INPUTS, Limits
from ops.dsl.builder import Builder
from ops.dsl.operands import as_array
from ops.dsl.refusals import Refusal
from ops.dsl.scopes import Scope
from ops.dsl.sizes import largest
from ops.dsl.source import Function
from ops.dsl.statements import Interpreter
from ops.dsl.traced import Compute, Operation, PortCast, TracedFunction, points
from ops.dsl.values import Array, describe
from ops.ir.dimensions import NotStatic
from ops.ir.expressions import subexpressions
from ops.ir.size_scope import size_scope
from ops.library.calls import Widened
from ops.opsets import DEFAULT_OPSET

# These bound the time to compile, and the last the time to run.
MAX_TRACED_OPERATIONS, MAX_OPERATIONS, MAX_TERMS = 2000, 20_000, 2**40


def trace(
    function: Function,
    inputs: Sequence[Tensor | None],
    attrs: Mapping[str, Any],
    registry: Registry,
    limits: Limits,
    opset: int = DEFAULT_OPSET,
) -> TracedFunction:
    """An optional input that is left out may be None. `opset` is that of the `onnx.*` calls."""
    function.input_names(len(inputs))
    keywords, present = function.complete(attrs), [each for each in inputs if each]
    for tensor in (each for each in present if each.dtype not in DTYPES):
        raise InputError("bad_dtype", f"a custom op does not take {tensor.dtype}; give it float32")
    wide = [each and _widened(each) for each in inputs]
    builder, scope = Builder(registry, limits, [each for each in wide if each], opset), Scope()
    for given, seen in zip(inputs, wide, strict=True):
        if given and seen and seen is not given and given.value is None:
            builder.add(PortCast(seen, given))
    try:
        with size_scope() as sizes:
            (interpreter := Interpreter(builder)).block(function.source.tree.body, scope)
            closure = interpreter.closure(function.node, scope)
            found = closure(*(each and Array.of(each) for each in wide), **deepcopy(keywords))
            outputs = _outputs(builder, found, function.node)
            if gives_bfloat16(each.dtype for each in present):
                outputs = tuple(_rounded(builder, each) for each in outputs)
            operations = live_operations(builder, outputs)
    except NotStatic as error:
        raise function.source.lines.located(Refusal(error.message, builder.node or function.node, error.code)) from None
    except Refusal as refusal:
        refusal.node = refusal.node or function.node
        raise function.source.lines.located(refusal) from None
    fed = tuple(each for each in present if each.value is None)
    return TracedFunction(function.name, fed, operations, outputs, tuple(sizes.requirements))


def gives_bfloat16(input_dtypes: Iterable[str]) -> bool:
    """Whether float32 results are rounded. The first float input decides: weights and scales come after the data."""
    return next((each for each in input_dtypes if DType(each).is_float), None) == "bfloat16"


def _widened(x: Tensor) -> Tensor:
    if x.dtype != "bfloat16":
        return x
    return Tensor(f"{x.name}.float32", x.shape, "float32") if x.value is None else Widened.of(x)


def _rounded(b: Builder, result: Tensor) -> Tensor:
    if result.dtype != "float32":
        return result
    b.add(operation := PortCast(b.tensor(result.shape, "bfloat16"), result))
    return operation.output


def _outputs(b: Builder, found: Any, node: ast.FunctionDef) -> tuple[Tensor, ...]:
    values = found if isinstance(found, tuple | list) else [found]
    b.node = node.body[-1]
    if not 0 < len(values) <= MAX_INPUTS or not all(isinstance(each, Array | int | float) for each in values):
        raise Refusal(f"{node.name} gives {describe(found)}; return a tensor, or a tuple of tensors", b.node)
    outputs: list[Tensor] = []
    for array in (as_array(b, each) for each in values):
        if not array.is_whole:
            raise Refusal("this result varies with an index outside its compute; return the compute's tensor", b.node)
        outputs.append(as_output(b, array, outputs))
    return tuple(outputs)


def as_output(b: Builder, array: Array, earlier: Sequence[Tensor]) -> Tensor:
    tensor = b.tensor_of(array)
    is_own = tensor not in earlier and any(tensor in operation.outputs for operation in b.operations)
    return tensor if is_own else b.store(array.axes, array.body).output


def live_operations(b: Builder, outputs: Sequence[Tensor]) -> tuple[Operation, ...]:
    wanted, operations, primitives = set[Tensor | None](outputs), list[Operation](), 0
    for operation, node in reversed(b.operations.items()):
        if wanted.isdisjoint(operation.outputs):
            continue
        operations.append(operation)
        wanted.update(operation.inputs)
        try:
            if isinstance(operation, Compute):
                primitives += sum(1 for _ in subexpressions(operation.body))
                b.check_size(operation.output.shape, operation.output.dtype)
                if (terms := largest(points(operation.axes + operation.reduced))) > MAX_TERMS:
                    raise Refusal(f"this has {terms} terms in all, and the limit is {MAX_TERMS}; use smaller shapes")
            if len(operations) > MAX_TRACED_OPERATIONS or primitives > MAX_OPERATIONS:
                problem = f"the op unrolls to more than {MAX_TRACED_OPERATIONS} tensors or {MAX_OPERATIONS} operations"
                raise Refusal(f"{problem}; use sum(... for r in range(n)) or whole tensors in place of long loops")
        except Refusal as refusal:
            refusal.node = node
            raise
    return tuple(reversed(operations))
