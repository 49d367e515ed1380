"""Refuse loops that a target cannot run, where LLVM or the linker would fail as if the fault were ours."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from tvm import ir
from tvm_ffi import structural_walk

from opforge.errors import InputError, OpforgeError
from opforge.plugin import Target
from ops.backends.cpu.stock.steps import StockObject
from ops.library.stock import StockFunction
from workers.tvm_code.isolation import Ended, Reply, run_apart


def require_instructions(function: StockFunction, target: Target) -> None:
    """LLVM ends its process when it is asked for an instruction that the CPU lacks."""
    calls = list[ir.Call]()
    structural_walk(list(function.module.functions.values()), (ir.Call, calls.append))
    if not any("call_llvm" in getattr(each.op, "name", "") for each in calls):
        return
    for cpu in target.variants or [target]:

        def attempt(cpu: Target = cpu) -> Reply:
            StockObject.of(function, "attempt", cpu)
            return None, []

        try:
            run_apart(attempt)
        except Ended as ended:
            # An exception is met again by the build, which reports it.
            if ended.status < 0:
                problem = f"{function.name} uses an intrinsic that {cpu.name} lacks; the job's log has LLVM's words"
                raise InputError("unsupported_target", f"{problem}. Use a target that has it") from None


@contextmanager
def naming_missing_functions(target: Target) -> Iterator[None]:
    try:
        yield
    except OpforgeError as error:
        if error.code != "link_failed" or not (found := re.search(r"undefined symbol: (\w+)", error.message)):
            raise
        problem = f'TVM\'s code for the source calls "{found[1]}", which the C library of {target.name} lacks'
        raise InputError("unsupported_target", f"{problem}; compute that part another way") from None
