"""Turn a function of a source into a traced one, and ask the source's reference."""

import inspect
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import te

from opforge.errors import InputError, OpforgeError
from opforge.graph import Tensor
from opforge.plugin import Registry, Target
from opforge.specs import MAX_INPUTS, Limits
from ops.dsl.builder import Builder
from ops.dsl.refusals import Refusal
from ops.dsl.source import Function
from ops.dsl.traced import Apply, Reshape, TracedFunction
from ops.dsl.tracing import as_output, live_operations
from ops.dsl.values import DTYPES, Array
from ops.ir.dimensions import Dim, NotStatic, is_static
from ops.ir.size_scope import size_scope
from ops.library.stock import ENTRY, StockFunction
from ops.opsets import DEFAULT_OPSET
from ops.tvm_code.expressions import Unreadable, dtype_of
from ops.tvm_code.graphs import GraphReader
from ops.tvm_code.source import TvmSource
from workers.tvm_code.checked_runs import run_checked
from workers.tvm_code.entries import Schedules, listing_of
from workers.tvm_code.execution import at_definition, execute
from workers.tvm_code.isolation import Reply
from workers.tvm_code.portability import require_instructions

# Of a build's time, for one run of a source.
SOURCE_SHARE = 1 / 3


@dataclass(frozen=True)
class TvmOp:
    """A function at some inputs. `operands` are what its reference takes: with the constants, and None for a gap."""

    function: Function
    attrs: Mapping[str, Any]
    operands: Sequence[Tensor | None]
    traced: TracedFunction

    @property
    def reference(self) -> str | None:
        assert isinstance(self.function.source, TvmSource)
        return self.function.source.reference_of(self.function)


class Tracer:
    """Of one build. `refusal` is what it raises in place of running any source, and `target` is a CPU."""

    def __init__(
        self, registry: Registry, limits: Limits, refusal: OpforgeError | None, target: Target, is_tuned: bool
    ) -> None:
        self._target, self._is_tuned = target, is_tuned
        self._registry, self._limits, self._refusal = registry, limits, refusal
        self._seconds = SOURCE_SHARE * limits.build_timeout_seconds
        self._listings: dict[tuple[Function, str], tuple[Any, list[np.ndarray]]] = {}
        self._unverified: list[TvmOp] = []
        self.ops: list[TvmOp] = []

    def take_unverified(self) -> Iterator[TvmOp]:
        """One for each function, attrs and static shapes, once."""
        while self._unverified:
            yield self._unverified.pop(0)

    def trace(self, function: Function, inputs: Sequence[Tensor | None], attrs: Mapping[str, Any]) -> TvmOp:
        """With no inputs, they are the function's own."""
        for each in (each for each in inputs if each and each.dtype not in DTYPES):
            raise InputError("bad_dtype", f"TVM code does not take {each.dtype}; give it float32")
        symbols = list(dict.fromkeys(n for each in inputs if each for n in each.shape if not is_static(n)))
        ports = [x and (x.dtype, [n if is_static(n) else f"n{symbols.index(n)}" for n in x.shape]) for x in inputs]
        key = (function, json.dumps([ports, attrs], sort_keys=True))
        if is_new := key not in self._listings:
            text, constants = self._execute(function, lambda load: _listing(function, load, ports, attrs))
            self._listings[key] = tvm.ir.load_json(text), constants
        try:
            operands = inputs or _own_inputs(self._listings[key][0])
            op = TvmOp(function, attrs, *self._read(function, operands, *self._listings[key]))
        except Unreadable as reason:
            raise at_definition(function, f"a port of {function.name} has {reason}, which a library cannot") from None
        except (Refusal, NotStatic) as refusal:
            raise at_definition(function, str(refusal), refusal.code) from None
        if is_new:
            for call in (each for each in op.traced.operations if isinstance(each, Apply)):
                # Tuning would run it in the process whose winners other builds reuse.
                if self._is_tuned:
                    problem = f'{call.attrs["function"]} has loops of its own, which cannot be tuned; leave out "tune"'
                    raise at_definition(function, problem, "bad_request")
                require_instructions(call.attrs["function"], self._target)
            self.ops.append(op)
            self._unverified += [] if symbols else [op]
        return op

    def expected(self, op: TvmOp, arrays: Sequence[np.ndarray], is_strict: bool = False) -> list[np.ndarray]:
        """From the source's reference, in a process that has not called the function.

        With `is_strict` there are no results if it raises, or meets a floating-point error such as an overflow.
        """
        given = iter(arrays)
        operands = [None if x is None else next(given) if x.value is None else x.value for x in op.operands]
        _, results = self._execute(op.function, lambda load: _reference(op, load(), operands, is_strict))
        if is_strict and not results:
            return []
        wanted = op.traced.outputs
        if [each.squeeze().shape for each in results] != [tuple(n for n in x.shape if n != 1) for x in wanted]:
            got, shapes = (" and ".join(str(list(each.shape)) for each in side) for side in (results, wanted))
            problem = f"{op.reference} gives {got or 'nothing'}, and {op.function.name} gives {shapes}; make them agree"
            raise at_definition(op.function, problem, "verification_failed")
        for each, port in zip(results, wanted, strict=True):
            # The cast would hide the difference.
            if each.dtype.kind == "f" and not port.dtype.is_float and (np.abs(np.modf(each)[0]) > 0).any():
                problem = f"{op.reference} gives fractions, and {op.function.name} gives {port.dtype}; make them agree"
                raise at_definition(op.function, problem, "verification_failed")
        with np.errstate(all="ignore"):
            return [each.astype(port.dtype).reshape(port.shape) for each, port in zip(results, wanted, strict=True)]

    def _execute(
        self, function: Function, work: Callable[[Callable[[], ModuleType]], Reply]
    ) -> tuple[Any, list[np.ndarray]]:
        if self._refusal:
            raise self._refusal
        return execute(function, self._seconds, work)

    def _read(
        self, function: Function, operands: Sequence[Tensor | None], listing: Any, constants: Sequence[np.ndarray]
    ) -> tuple[list[Tensor | None], TracedFunction]:
        names = iter(_distinct(listing["names"]))
        named = [each and (each if each.name else replace(each, name=next(names, "input"))) for each in operands]
        present = [each for each in named if each]

        def traced(is_scheduled: bool) -> TracedFunction:
            b = Builder(self._registry, self._limits, present, DEFAULT_OPSET)
            with size_scope() as scope:
                values, sizes = _bound(b, function, listing["placeholders"], present)
                results = _results(GraphReader(b, sizes, run_checked), listing, values, constants, is_scheduled)
                if not 0 < len(results) <= MAX_INPUTS:
                    raise Refusal(f"{function.name} has {len(results)} outputs; give it 1 to {MAX_INPUTS}")
                outputs = list[Tensor]()
                for each in results:
                    outputs.append(as_output(b, Array.of(each), outputs))
                fed, operations = tuple(x for x in present if x.value is None), live_operations(b, outputs)
            return TracedFunction(function.name, fed, operations, tuple(outputs), tuple(scope.requirements))

        return named, replace(traced(True), unscheduled=traced(False) if "calls" in listing else None)


def _listing(
    function: Function, load: Callable[[], ModuleType], ports: Sequence[Any], attrs: Mapping[str, Any]
) -> Reply:
    symbols = {size: te.var(size, "int64") for port in ports if port for size in port[1] if isinstance(size, str)}
    names = [*(name.rstrip("?.") for name in function.inputs), *["input"] * len(ports)]
    inputs = [
        x and te.placeholder([symbols.get(n, n) for n in x[1]], x[0], name)
        for x, name in zip(ports, names, strict=False)
    ]
    schedules, is_huawei = Schedules(), getattr(function.source, "is_huawei", False)
    listing, constants = listing_of(function.name, getattr(load(), function.name), inputs, attrs, schedules, is_huawei)
    return tvm.ir.save_json(tvm_ffi.convert(listing)), constants


def _reference(op: TvmOp, module: ModuleType, operands: Sequence[np.ndarray | None], is_strict: bool) -> Reply:
    """It is given the attrs that it takes, with the function's defaults."""
    reference = getattr(module, op.reference or "")
    parameters = list(inspect.signature(reference).parameters.values())
    defaults = {
        name: attr.default for name, attr in op.function.attrs.items() if attr.default is not None and not attr.required
    }
    takes = {each.name for each in parameters[len(operands) :]} | {
        x.name for x in parameters if x.kind == x.KEYWORD_ONLY
    }
    takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters)
    attrs = {name: value for name, value in (defaults | dict(op.attrs)).items() if takes_any or name in takes}
    try:
        with np.errstate(all="raise" if is_strict else "ignore"):
            found = reference(*(each if each is None else each.copy() for each in operands), **attrs)
    except Exception:
        if is_strict:
            return None, []
        raise
    is_several = isinstance(found, tuple) or (isinstance(found, list) and len(op.traced.outputs) > 1)
    results = [np.asarray(each) for each in (found if is_several else [found])]
    if any(each.dtype.kind not in "biuf" for each in results):
        raise Refusal(f"{op.reference} must return an array of numbers for each output")
    return None, results


def _distinct(names: Sequence[str]) -> list[str]:
    plain = [str(name)[:100] for name in names]
    return [name if name and plain.count(name) == 1 else f"{name or 'input'}_{at}" for at, name in enumerate(plain)]


def _own_inputs(listing: Any) -> list[Tensor | None]:
    for each in listing["placeholders"]:
        if any(not isinstance(size, tvm.tirx.IntImm) for size in each.shape):
            raise Unreadable("a size that no input gives")
    return [Tensor("", tuple(map(int, each.shape)), dtype_of(each)) for each in listing["placeholders"]]


def _bound(
    b: Builder, function: Function, placeholders: Sequence[te.Tensor], inputs: Sequence[Tensor]
) -> tuple[list[Tensor], dict[Any, Dim]]:
    """The tensor of each placeholder, and the size of each of their variables."""
    if len(placeholders) != len(inputs):
        problem = f"{function.name} has {len(placeholders)} inputs, and is given {len(inputs)}; give one entry for each"
        raise Refusal(problem, code="wrong_arity")
    values, sizes = list[Tensor](), dict[Any, Dim]()
    for own, given in zip(placeholders, inputs, strict=True):
        sizes |= {n: size for n, size in zip(own.shape, given.shape, strict=False) if isinstance(n, tvm.ir.Var)}
        wanted = b.tensor([sizes[n] if n in sizes else int(n) for n in own.shape], dtype_of(own))
        b.check_size(wanted.shape, wanted.dtype)
        # Huawei's files merge axes, and drop those of size 1.
        is_reshaped = getattr(function.source, "is_huawei", False) and wanted.size == given.size
        if wanted.dtype != given.dtype or not (wanted.shape == given.shape or is_reshaped):
            theirs, ours = (f"{each.dtype}{list(each.shape)}" for each in (wanted, given))
            raise Refusal(f'{function.name} takes {theirs} as "{given.name}", and is given {ours}', code="bad_shape")
        if wanted.shape != given.shape:
            b.add(Reshape(wanted, given))
        values.append(given if wanted.shape == given.shape else wanted)
    return values, sizes


def _results(
    reader: GraphReader, listing: Any, inputs: list[Tensor], constants: Sequence[np.ndarray], is_scheduled: bool
) -> list[Tensor]:
    if "results" in listing:
        return reader.tensors(listing["results"], list(zip(listing["placeholders"], inputs, strict=True)))
    values = [*inputs, *(Tensor.constant("constant", each) for each in constants)]
    for call in listing["calls"]:
        operands, module = [values[number] for number in call["operands"]], tvm.IRModule(call["module"].functions)
        module[ENTRY] = module[ENTRY] if is_scheduled else call["unscheduled"]
        function = StockFunction(str(call["name"]), module, len(operands))
        if function.ports[: len(operands)] != [(each.shape, each.dtype) for each in operands]:
            raise Refusal(f"{function.name} is called with tensors that are not like its buffers", code="bad_shape")
        values += (reader.call if is_scheduled else reader.blocks)(function, operands)
    return [values[number] for number in listing["outputs"]]
