"""The code of a step that calls a function of stock TVM's."""

from collections.abc import Sequence
from dataclasses import dataclass

import tvm
from tvm import tirx

from opforge.graph import Call, Tensor
from opforge.plugin import Target
from ops.backends.cpu.code import Code
from ops.backends.cpu.stock.lowering import POOL_OFFSET, lower, refusal
from ops.backends.cpu.stock.objects import object_code
from ops.ir.size_scope import OUT_OF_RANGE
from ops.library.stock import STOCK, StockFunction
from ops.registry import registry
from ops.tvm_errors import cause_of


@registry.kernel("stock_tvm", device="cpu", ops=[STOCK.name], plain=True)
def stock_tvm(call: Call, target: Target) -> int:
    """The loops of the source, as TVM lowers them."""
    return 100


@dataclass(frozen=True)
class StockObject:
    symbol: str
    code: bytes
    workspace_bytes: int
    task_bytes: int
    max_tasks: int

    @classmethod
    def of(cls, function: StockFunction, symbol: str, target: Target) -> "StockObject":
        llvm = tvm.target.Target({"kind": "llvm", **target.llvm})
        # For RISC-V's vectors TVM would make scalable ones, of which LLVM cannot take an exp.
        fixed = [each for each in target.llvm.get("mattr", ()) if each != "+v"]
        try:
            lowered = lower(function, symbol, tvm.target.Target({"kind": "llvm", **target.llvm, "mattr": fixed}))
            code = object_code(function, lowered.module, llvm, target)
        except (RuntimeError, ValueError, TypeError) as error:
            raise refusal(function, f"cannot be lowered by TVM for {target.name}: {cause_of(error)}") from error
        return cls(symbol, code, lowered.workspace_bytes, lowered.task_bytes, lowered.max_tasks)

    def emit_call(self, code: Code, buffers: Sequence[Tensor]) -> None:
        workspace = Tensor("workspace", (max(self.workspace_bytes, 1),), "uint8")
        pointers = [code.memory(each).pointer for each in (workspace, *buffers)]
        # The tasks' memory follows the first line of each thread's scratch space.
        code.scratch("uint8", self.task_bytes)
        call = tirx.call_extern("int32", self.symbol, code.scratch_address(POOL_OFFSET), *pointers)
        code.fail_when(~code.bind(call, "int32").equals(0), OUT_OF_RANGE)
