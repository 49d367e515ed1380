"""Run a TIR function on this CPU one element at a time, checking each access that it makes."""

from typing import Any

import numpy as np
import tvm

from ops.backends.cpu.stock.lowering import skipping
from ops.dsl.oracle_ops import NoOracle
from ops.dsl.primitives import OutOfRange
from ops.library.stock import ENTRY, StockFunction
from ops.tvm_errors import cause_of
from workers.tvm_code.instrumentation import instrumented
from workers.tvm_code.isolation import Ended, Reply, run_apart
from workers.tvm_code.paths import without_paths

# What the outputs hold before a run. As a float it is NaN.
UNWRITTEN = 0xFF
# On the checks, these would take minutes. LLVM does as much.
OPTIMIZATIONS = {
    "CommonSubexprElim",
    "HoistIfThenElse",
    "LoopPartition",
    "NarrowDataType",
    "RemoveNoOp",
    "RenormalizeSplitPattern",
    "StmtSimplify",
    "StorageRewrite",
}


def run_checked(*arrays: np.ndarray, function: StockFunction) -> list[np.ndarray]:
    """Raises `OutOfRange` for a fault, and `NoOracle` if this CPU cannot run it."""
    host = tvm.target.Target({"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu()})
    try:
        module, faults = instrumented(function, host)
    except (RuntimeError, ValueError, TypeError) as error:
        cause = without_paths(cause_of(error))
        raise NoOracle(f"TVM cannot lower {function.name} for the worker's CPU: {cause}") from None

    def run(only_builds: bool = False) -> Reply:
        with skipping(OPTIMIZATIONS.__contains__):
            entry = tvm.tirx.build(module, host)[ENTRY]
        if only_builds:
            return None, []
        tensors = [tvm.runtime.tensor(np.array(each, order="C")) for each in (*arrays, *_unwritten(function))]
        try:
            entry(*tensors)
        except Exception as error:  # An assertion names its own class.
            return f"fails ({without_paths(cause_of(error))})", []
        for number, (tensor, given) in enumerate(zip(tensors, arrays, strict=False)):
            if tensor.numpy().tobytes() != given.tobytes():
                return f'writes to its input "{function.module[ENTRY].params[number].name}"', []
        return None, [each.numpy() for each in tensors[len(arrays) :]]

    try:
        fault, outputs = run_apart(run)
    except Ended as ended:
        fault = faults.get(ended.status) or _cause_of_crash(ended, function, run)
    if fault:
        raise OutOfRange(f"{function.name} {fault}")
    return outputs


def _cause_of_crash(ended: Ended, function: StockFunction, run: Any) -> str:
    try:
        run_apart(lambda: run(only_builds=True))
    except Ended:
        raise NoOracle(f"the worker's CPU lacks what {function.name} uses") from None
    return str(ended)


def looks_unwritten(values: np.ndarray) -> bool:
    """Whether an element is what the outputs hold before a run. A signed integer may just be -1."""
    return bool((values.ravel().view("uint8").reshape(-1, values.itemsize) == UNWRITTEN).all(1).any())


def _unwritten(function: StockFunction) -> list[np.ndarray]:
    ports = function.ports[function.input_count :]
    return [
        np.full((*shape, np.dtype(dtype).itemsize), UNWRITTEN, "uint8").view(dtype)[..., 0] for shape, dtype in ports
    ]
