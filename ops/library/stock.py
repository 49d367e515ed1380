"""The op that stands for a function of TVM's own IR, which stock TVM lowers as it is written."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import s_tir, te, tirx
from tvm_ffi import structural_walk

from opforge.errors import InputError
from opforge.plugin import DTYPES, Definition
from ops.library.computes import dtype_of, extern, shape_of

ENTRY = "main"


@dataclass(frozen=True, eq=False)
class StockFunction:
    """The `ENTRY` of an IRModule. It has buffers of static shapes: the inputs, and then the outputs."""

    name: str
    module: Any
    input_count: int

    def __repr__(self) -> str:
        return self.name

    @property
    def ports(self) -> list[tuple[tuple[int, ...], str]]:
        """The shape and the dtype of each buffer."""
        return [(tuple(map(int, each.shape)), str(each.dtype)) for each in self.module[ENTRY].params]

    @property
    def flops(self) -> int:
        """0 if a loop has no fixed length, for which TVM would count the most that its dtype holds."""
        loops = list[Any]()
        structural_walk(list(self.module.functions.values()), ((tirx.For, tirx.While), loops.append))
        if not all(isinstance(getattr(each, "extent", None), tirx.IntImm) for each in loops):
            return 0
        try:
            return round(s_tir.analysis.estimate_tir_flops(self.module))
        except RuntimeError:  # It has no rule for some node.
            return 0


def call_stock(*inputs: te.Tensor, function: StockFunction) -> list[te.Tensor]:
    """A stage is one tensor, so the first output's runs the function, and the others' only name what it writes."""
    if not all(math.prod(shape) for shape, _ in function.ports):
        raise InputError("bad_shape", f"{function.name} has an empty buffer; a schedule needs elements to loop over")
    first, *others = function.ports[function.input_count :]
    leader = extern("stock", *first, *inputs, function=function)
    return [leader, *(extern("stock_output", *port, leader, number=n) for n, port in enumerate(others, 1))]


STOCK = Definition("tvm.function", call_stock, dtypes=DTYPES)


def with_schedule(name: str, compute: Callable[..., Any], schedule: Callable[[Any], None]) -> Callable[..., Any]:
    """A compute like this one, whose loops are those that `schedule` makes of an `s_tir.Schedule`."""

    def scheduled(*inputs: te.Tensor | None, **attrs: Any) -> list[te.Tensor]:
        present = [each for each in inputs if each is not None]
        own = [None if each is None else te.placeholder(shape_of(each), dtype_of(each)) for each in inputs]
        results: te.Tensor | Sequence[te.Tensor] = compute(*own, **attrs)
        outputs = [results] if isinstance(results, te.Tensor) else list(results)
        loops = s_tir.Schedule(te.create_prim_func([*(each for each in own if each is not None), *outputs]))
        schedule(loops)
        return call_stock(*present, function=StockFunction(name, tvm.IRModule(loops.mod.functions), len(present)))

    return scheduled
