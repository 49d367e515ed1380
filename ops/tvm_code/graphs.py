"""Make a traced function of TE tensors and of calls of TIR functions."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import tvm
from tvm import ir, te, tirx
from tvm_ffi import get_global_func, structural_map

from opforge.graph import Tensor
from ops.dsl.builder import Builder
from ops.dsl.refusals import Refusal
from ops.dsl.traced import Apply
from ops.dsl.values import DTYPES
from ops.ir.dimensions import Dim, NotStatic, is_static
from ops.library.stock import ENTRY, STOCK, StockFunction
from ops.tvm_code.blocks import formulas_of
from ops.tvm_code.expressions import Reader, Unreadable
from ops.tvm_errors import cause_of

RunStock = Callable[..., list[np.ndarray]]

log = logging.getLogger(__name__)


class GraphReader:
    """It adds operations to a builder. `run_stock(*arrays, function=...)` is the oracle of what stays a call."""

    def __init__(self, b: Builder, sizes: Mapping[Any, Dim], run_stock: RunStock) -> None:
        self._b, self._sizes, self._stock = b, sizes, replace(STOCK, reference=run_stock)

    def call(self, function: StockFunction, inputs: Sequence[Tensor]) -> list[Tensor]:
        for shape, dtype in function.ports:
            if dtype not in DTYPES:
                raise Refusal(f"{function.name} has a buffer of {dtype}; use {', '.join(DTYPES)}", code="bad_dtype")
            self._b.check_size(shape, dtype)
        outputs = tuple(self._b.tensor(*port) for port in function.ports[function.input_count :])
        self._b.add(Apply(outputs, self._stock, tuple(inputs), {"function": function}))
        return list(outputs)

    def blocks(self, function: StockFunction, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The same results from its formulas alone, if it has such."""
        entry = function.module[ENTRY]
        known = dict(zip(entry.params, inputs, strict=False))

        def finished(buffer: Any) -> Tensor:
            if buffer not in known:
                raise Unreadable("a buffer that is read before it is whole")
            return known[buffer]

        reader = Reader(self._b, {}, finished)
        try:
            with self._attempt():
                for formula in formulas_of(entry.body):
                    if formula.buffer in known:
                        raise Unreadable("a buffer that several blocks write")
                    shape = list(map(reader.size, formula.buffer.shape))
                    known[formula.buffer] = reader.compute(formula.variables, shape, formula.body)
                return list(map(finished, entry.params[function.input_count :]))
        except (Unreadable, Refusal):
            return self.call(function, inputs)

    def tensors(self, outputs: Sequence[te.Tensor], given: Sequence[tuple[te.Tensor, Tensor]]) -> list[Tensor]:
        """A stage that no formula of ours can say is lowered by TVM, with no schedule."""
        known = {_key(placeholder): tensor for placeholder, tensor in given}
        reader = Reader(self._b, self._sizes, lambda tensor: known[_key(tensor)])
        ops = _in_order(outputs)
        if any(isinstance(op, te.ScanOp) for op in ops):
            raise Refusal("TVM no longer lowers te.scan; write its loop in TVMScript", code="unsupported_ops")
        for op in ops:
            results = [op.output(number) for number in range(op.num_outputs)]
            if isinstance(op, te.PlaceholderOp):
                if _key(results[0]) not in known:
                    raise Refusal(f'the placeholder "{op.name}" is none of the inputs; use those that are given')
                continue
            try:
                with self._attempt():
                    if not isinstance(op, te.ComputeOp):
                        raise Unreadable("a procedure")
                    variables, shape = [each.var for each in op.axis], list(map(reader.size, results[0].shape))
                    made = [reader.compute(variables, shape, body) for body in op.body]
            except Unreadable as reason:
                log.info('the stage "%s" has %s, so TVM lowers it, with no schedule', op.name, reason)
                operands = [known[_key(each)] for each in op.input_tensors]
                made = self.call(_alone(op, operands, reason), operands)
            except Refusal as refusal:
                raise Refusal(f'in the stage "{op.name}", {refusal.problem}', code=refusal.code) from None
            known |= zip(map(_key, results), made, strict=True)
        return [known[_key(each)] for each in outputs]

    @contextmanager
    def _attempt(self) -> Iterator[None]:
        """What it leaves behind when it fails is read by nothing, and so is dropped."""
        try:
            yield
        except RecursionError:
            raise Unreadable("a formula that is nested too deeply") from None


def _key(tensor: te.Tensor) -> tuple[Any, int]:
    """Tensors with no axes refuse to be compared."""
    return tensor.op, tensor.value_index


def _in_order(outputs: Sequence[te.Tensor]) -> list[Any]:
    """Producers first, and without recursion, as they may be a long chain."""
    done, pending = dict[Any, None](), [each.op for each in outputs]
    while pending:
        if unread := [each.op for each in pending[-1].input_tensors if each.op not in done]:
            pending += reversed(unread)
        else:
            done[pending.pop()] = None
    return list(done)


def _alone(op: Any, operands: Sequence[Tensor], reason: Unreadable) -> StockFunction:
    """A function of one stage, whose sources are its inputs."""
    for size in (size for each in operands for size in each.shape if not is_static(size)):
        raise NotStatic(size)
    fresh = {_key(each): te.placeholder(each.shape, each.dtype, each.op.name) for each in op.input_tensors}

    def redirected(call: Any) -> Any:
        return (
            fresh[_key(call.args[0])](*list(call.args)[1:])
            if call.args and isinstance(call.args[0], te.Tensor)
            else call
        )

    if isinstance(op, te.ComputeOp):
        bodies = [structural_map(body, (ir.Call, redirected), order="pre") for body in op.body]
        if isinstance(first := bodies[0], tirx.Reduce):
            # The results of one reduction must share its very parts.
            parts = first.combiner, first.source, first.axis, first.condition
            bodies = [tirx.Reduce(*parts, number, first.init) for number in range(len(bodies))]
        op = get_global_func("te.ComputeOp")(op.name, op.tag, op.attrs, op.axis, bodies)
    elif isinstance(op, te.ExternOp):
        buffers = op.input_placeholders, op.output_placeholders
        op = get_global_func("te.ExternOp")(
            op.name, op.tag, op.attrs, [fresh[_key(x)] for x in op.inputs], *buffers, op.body
        )
    try:
        function = te.create_prim_func([*fresh.values(), *map(op.output, range(op.num_outputs))])
    except (RuntimeError, TypeError, ValueError) as error:
        raise Refusal(f'the stage "{op.name}" has {reason}, which TVM cannot lower: {cause_of(error)}') from None
    return StockFunction(f'the stage "{op.name}"', tvm.IRModule({ENTRY: function}), len(fresh))
