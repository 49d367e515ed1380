"""Run each call's TE compute, and read the stages that it makes into expressions."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from tvm import te

from opforge.errors import InputError
from opforge.graph import Call, Graph, Tensor
from opforge.plugin import Kernel, Target
from ops.ir.expressions import Expr, expr, literal, of_size
from ops.ir.module import Module
from ops.ir.size_scope import size_scope
from ops.ir.sizes import size_sources
from ops.ir.stages import Stage, copy_of
from ops.library.calls import StageDefinition, Widened, as_te, run_compute
from ops.library.computes import (
    COMBINERS,
    INTRINSICS,
    OPERATORS,
    PRIMITIVE_PREFIX,
    Notes,
    PrimExpr,
    dtype_of,
    notes_of,
    shape_of,
    size_of,
)
from ops.library.sizes import REQUIRE
from ops.library.stock import with_schedule


def lower_to_stages(module: Module) -> None:
    module.stages, module.outputs = stages_of(module.graph, module.kernels, module.effects, module.target)


def stages_of(
    graph: Graph, kernels: Mapping[Call, Kernel], effects: dict[Stage, Tensor], target: Target | None = None
) -> tuple[list[Stage], list[Stage]]:
    """The stages that compute, producers first, and the stage of each result. It adds to the `effects`."""
    stage_of = {tensor: Stage(tensor.shape, tensor.dtype, buffer=tensor) for tensor in graph.inputs}
    stages: list[Stage] = []
    paddings: dict[Hashable, Stage] = {}
    sources = {tensor for call in graph.calls for tensor in size_sources(call)}

    def find(tensor: Tensor) -> Stage:
        stored = tensor.source if isinstance(tensor, Widened) else tensor
        return stage_of.setdefault(tensor, Stage(tensor.shape, stored.dtype, buffer=stored))

    def read_compute(call: Call) -> None:
        arguments = {tensor: as_te(tensor) for tensor in call.inputs if tensor is not None}
        known = {arguments[tensor].op: find(tensor) for tensor in arguments}
        reader = _CallReader(call, kernels[call], known, stages, paddings)
        inputs = [tensor and arguments[tensor] for tensor in call.inputs]
        results = run_compute(_compute_of(call, kernels[call], target), inputs, call.attrs)
        for tensor, result in zip(call.outputs, results, strict=False):
            if (shape_of(result), dtype_of(result)) != (tensor.shape, tensor.dtype):
                raise ValueError(f'the kernel "{kernels[call].name}" gives another shape or dtype than its op')
            stage_of[tensor] = reader.stage(result)

    for call in graph.calls:
        if isinstance(call.definition, StageDefinition):
            stages.append(stage := call.definition.compute(*map(find, filter(None, call.inputs)), **call.attrs))
            stage.node, stage.kernel, stage_of[call.outputs[0]] = call.name, kernels[call], stage
        else:
            with size_scope():
                read_compute(call)
        if call.definition is REQUIRE:
            effects[stages[-1]] = call.outputs[0]
        for tensor in (each for each in call.outputs if each in sources):
            stages.append(copy := copy_of(stage_of[tensor]))
            copy.stored, copy.kernel, effects[copy], stage_of[tensor] = True, kernels[call], tensor, copy
    return stages, [find(tensor) for tensor in graph.results]


def _stays_row_major(stage: Stage) -> bool:
    """Whether it is stored, and the choice of layouts leaves it alone."""
    return stage.stored and not (stage.pieces or stage.asks_order or (stage.combine and stage.schedule))


def _compute_of(call: Call, kernel: Kernel, target: Target | None) -> Callable[..., Any]:
    compute = kernel.compute or call.definition.compute
    if not callable(kernel.schedule):
        return compute
    return with_schedule(kernel.name, compute, lambda loops: kernel.schedule(loops, target))


@dataclass
class _CallReader:
    call: Call
    kernel: Kernel
    known: dict[te.Operation, Stage]
    stages: list[Stage]
    paddings: dict[Hashable, Stage]

    def stage(self, tensor: te.Tensor) -> Stage:
        """Sources first, and without recursion, as one op may be a long chain of stages."""
        pending = [tensor]
        while pending:
            last = pending[-1]
            if last.op in self.known:
                pending.pop()
            elif unread := [each for each in last.op.input_tensors if each.op not in self.known]:
                pending += reversed(unread)
            else:
                self.known[last.op] = self._new_stage(last, notes_of(last))
        return self.known[tensor.op]

    def _new_stage(self, tensor: te.Tensor, notes: Notes) -> Stage:
        stage = Stage(shape_of(tensor), dtype_of(tensor), None, self.call.name, self.kernel)
        if notes.value is not None:
            stage.buffer = Tensor.constant(self.call.name, notes.value)
            return stage
        if notes.extern:
            stage.extern, stage.stored = notes.extern, True
            stage.operands = tuple(map(self._row_major, notes.operands))
            self.stages.append(stage)
            return stage
        if not isinstance(tensor.op, te.ComputeOp) or len(tensor.op.body) != 1:
            raise self._refusal("a stage that is not one te.compute")
        body = tensor.op.body[0]
        inner = list(body.axis) if type(body).__name__ == "Reduce" else None
        numbers = {axis.var.__chandle__(): number for number, axis in enumerate([*tensor.op.axis, *(inner or ())])}
        if inner is None:
            stage.body = self._expr(body, numbers)
        else:
            combine = OPERATORS.get(type(body.combiner.result[0]).__name__)
            if combine not in COMBINERS or body.init or any(int(axis.dom.min) for axis in inner):
                raise self._refusal("a reduction other than a sum, product, maximum or minimum from 0")
            condition, stage.body = self._expr(body.condition, numbers), self._expr(body.source[0], numbers)
            stage.reduce(combine, tuple(size_of(axis.dom.extent) for axis in inner), condition)
        stage.scan, stage.stored = notes.scan, notes.stored or notes.scan is not None
        stage.pieces = tuple((self.stage(piece), corner) for piece, corner in notes.pieces)
        stage.order, stage.asks_order = notes.order or stage.order, notes.order is not None
        stage.recomputed = notes.recomputed
        if stage.stored and stage.pieces:
            # Convolutions of one tensor share its padding.
            first = self.paddings.setdefault((stage.shape, stage.order, stage.body, stage.plain), stage)
            if first is not stage:
                return first
        self.stages.append(stage)
        return stage

    def _row_major(self, tensor: te.Tensor) -> Stage:
        """The tensor in a buffer. What computes it is fused into the copy."""
        stage = self.stage(tensor)
        if (stage.buffer is None and not _stays_row_major(stage)) or stage.dtype != dtype_of(tensor):
            stage = copy_of(stage)
            stage.dtype, stage.stored = dtype_of(tensor), True
            self.stages.append(stage)
        return stage

    def _expr(self, tir: PrimExpr, axes: dict[int, int]) -> Expr:
        kind, dtype = type(tir).__name__, dtype_of(tir).arithmetic

        def node(op: str, *operands: PrimExpr, data: Any = None) -> Expr:
            return expr(op, dtype, *(self._expr(operand, axes) for operand in operands), data=data)

        if kind == "Var" and tir.__chandle__() not in axes:
            return of_size(size_of(tir))
        if kind == "Var":
            return expr("axis", dtype, data=axes[tir.__chandle__()])
        if kind in ("IntImm", "FloatImm"):
            return literal(bool(tir.value) if dtype == "bool" else tir.value, dtype)
        if kind in OPERATORS:
            return node(OPERATORS[kind], tir.a, tir.b)
        if kind == "Not":
            return node("logical_not", tir.a)
        if kind == "Select":
            return node("where", tir.condition, tir.true_value, tir.false_value)
        if kind == "Cast" and (dtype_of(tir.value), dtype_of(tir)) == ("float16", "float32"):
            return self._expr(tir.value, axes)  # Its expression is float32 already.
        if kind == "Cast":
            return node("to_float16" if dtype_of(tir) == "float16" else "cast", tir.value)
        if kind != "Call":
            raise self._refusal(f"TVM's {kind}")
        name, arguments = tir.op.name.rpartition(".")[2], list(tir.args)
        if name == "tensor_load":
            return node("read", *arguments[1:], data=self.stage(arguments[0]))
        if name == "call_pure_extern":
            name = arguments.pop(0).value.removeprefix(PRIMITIVE_PREFIX)
        return node(INTRINSICS.get(name, name), *arguments)

    def _refusal(self, what: str) -> InputError:
        message = f'"{self.call.name}" ({self.call.definition.name}) uses {what}, which the CPU device cannot build'
        return InputError("unsupported_ops", message)
