"""A work-item's running total, and how a work-group joins those."""

from ops.backends.gpu.code import Code, literal
from ops.backends.gpu.emitter import Emitter
from ops.backends.gpu.primitives import Scalar, apply
from ops.ir.expressions import Expr
from ops.ir.stages import identity_of

# Reading this many from local memory takes about as long as the barriers of a binary tree would.
FAN_IN = 16


class Total:
    def __init__(self, code: Code, combine: str, dtype: str, variable: str | None = None) -> None:
        """It starts anew, unless it is in a `variable` already."""
        self._code, self._combine = code, combine
        self.value = Scalar(code, variable or code.let(dtype, literal(identity_of(combine, dtype), dtype)), dtype)

    def take(self, value: Scalar) -> None:
        self._become(self._combine, value)

    def take_term(self, emitter: Emitter, source: Expr) -> None:
        if (self._combine, source.op) == ("add", "multiply"):
            self._become("multiply_add", *map(emitter.value, source.args))
        else:
            self.take(emitter.value(source))

    def join(self, lane: str, lanes: int, stride: int) -> None:
        """Lane 0 takes in the other lanes' totals. Their items are `stride` apart. The totals must be `kept`."""
        code = self._code
        shared = code.local(self.value.dtype, code.items) if lanes > 1 else ""
        with_totals = lanes
        while with_totals > 1:
            takers = max(with_totals // FAN_IN, 1)
            with code.each_item():
                code.line(f"if ({lane} >= {takers} && {lane} < {with_totals}) {shared}[item] = {self.value};")
            code.line("LOCAL_BARRIER;")
            others = code.loop(with_totals // takers, "1", unroll=True)
            with code.each_item(), code.block(f"if ({lane} < {takers})"), others as other:
                self.take(self.value.new(f"{shared}[item + {other} * {takers * stride}]"))
            with_totals = takers

    def _become(self, op: str, *operands: Scalar) -> None:
        self._code.line(f"{self.value} = {apply(op, self.value.dtype, *operands, self.value)};")
