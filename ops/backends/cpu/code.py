"""Build a TIR function statement by statement, with explicit vectors.

Nothing here goes through TVM's simplifier, which treats floats as reals.
"""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from tvm import ir, tirx

from opforge.dtypes import DType
from opforge.graph import Tensor
from opforge.plugin import Target
from ops.backends.cpu.sizes import size_evaluator
from ops.backends.cpu.values import Operand, Value, vector_type
from ops.ir.dimensions import Dim, SymbolicDim, maximum, minimum, most
from ops.ir.sizes import bound_from_dims

SCRATCH_ALIGNMENT = CACHE_LINE_BYTES = 64


def _shuffle(lanes: tuple[int, ...], *vectors: Any) -> Any:
    return tirx.Shuffle(list(vectors), list(lanes))


@dataclass(frozen=True, eq=False)
class Memory:
    """Elements of one dtype: a kernel's argument, or a part of the thread's scratch space."""

    code: Code
    buffer: Any
    dtype: DType
    pointer: Any

    def _where(self, address: Operand, lanes: int) -> Any:
        start = self.code.as_value(address, "int64").expr
        return [tirx.Ramp(start, tirx.IntImm("int64", 1), lanes) if lanes > 1 else start]

    def load(self, address: Operand, lanes: int = 1) -> Value:
        """Adjacent elements from a scalar address, or one element from each lane of a vector of addresses."""
        gathered = address.lanes if isinstance(address, Value) else 1
        return self.code.bind(tirx.BufferLoad(self.buffer, self._where(address, lanes)), self.dtype, lanes * gathered)

    def store(self, address: Operand, value: Value) -> None:
        self.code.statements.append(tirx.BufferStore(self.buffer, value.expr, self._where(address, value.lanes)))

    def address_of(self, element: Operand, more_bytes: int = 0) -> Any:
        offset = (self.code.as_value(element, "int64") * self.dtype.itemsize).view("uint64").expr
        start = tirx.reinterpret("uint64", self.pointer) + offset
        return tirx.reinterpret("handle", start + tirx.const(more_bytes, "uint64"))

    def prefetch(self, address: Value, count: int, level: int = 1) -> None:
        """Start bringing adjacent elements into this level of cache. An address past the end is harmless."""
        self.code.prefetched.add(self)
        read, keep, data = (tirx.const(flag, "int32") for flag in (0, 4 - level, 1))
        for offset in range(0, count * self.dtype.itemsize, CACHE_LINE_BYTES):
            line = self.address_of(address, offset)
            self.code.statements.append(
                tirx.Evaluate(tirx.call_llvm_intrin("", "llvm.prefetch", line, read, keep, data))
            )

    def element_number(self) -> Value:
        """The start's address, counted in elements."""
        return self.code.bind(tirx.reinterpret("uint64", self.pointer), "uint64").view("int64") / self.dtype.itemsize


class Register:
    """A place on the stack that LLVM turns into a register. It may change across loop iterations and branches."""

    def __init__(self, code: Code, dtype: str, lanes: int) -> None:
        self.code, self.dtype, self.lanes = code, dtype, lanes
        # TVM allots a bit for each bool, but stores a byte.
        self._stored_type = vector_type("uint8" if dtype == "bool" else dtype, lanes)
        code.registers[self._stored_type] += 1
        self._buffer, declaration, self._stored = _slot(self._stored_type, code.registers[self._stored_type])
        code.declarations.append(declaration)

    def assign(self, expr: Any) -> None:
        stored = tirx.Cast(self._stored_type, expr) if self.dtype == "bool" else expr
        self.code.statements.append(tirx.BufferStore(self._buffer, stored, [0]))

    def contents(self) -> Any:
        return tirx.Cast(vector_type("bool", self.lanes), self._stored) if self.dtype == "bool" else self._stored

    def get(self) -> Value:
        return self.code.bind(self.contents(), self.dtype, self.lanes)

    def set(self, value: Operand) -> None:
        self.assign(self.code.as_value(value, self.dtype).spread(self.lanes).expr)


@cache
def _slot(dtype: str, number: int) -> tuple[Any, Any, Any]:
    """A register's buffer, its declaration and its load. They are slow to make, so all functions share them."""
    buffer = _buffer(dtype, 1, -1, "local")
    return buffer, tirx.AllocBuffer(buffer), tirx.BufferLoad(buffer, [0])


def _pointer_to(dtype: str) -> Any:
    return ir.PointerType(ir.PrimType(dtype))


def _buffer(dtype: str, size: int, alignment: int, scope: str = "") -> Any:
    extent = tirx.IntImm("int64", max(size, 1))
    return tirx.decl_buffer((extent,), dtype, "buffer", scope=scope, data_alignment=alignment, layout=None)


class Code:
    """The function of one `Step`. A `plain` one is scalar, and leaves its maths to the C library."""

    def __init__(self, target: Target, plain: bool) -> None:
        self.target, self.plain = target, plain
        self.buffers: dict[Tensor, Memory] = {}
        self.prefetched: set[Memory] = set()
        # Inside a loop over blocks of rows: the block's first row along each axis. The block is one task's.
        self.block_origin: dict[Hashable, Value] = {}
        self._in_scratch: dict[Tensor, Memory] = {}
        # Functions in LLVM's own language, by name.
        self.imported_llvm: dict[str, str] = {}
        self.scratch_bytes = 0
        self.max_tasks: Dim = 1
        self._sizes = size_evaluator(self)
        self.registers: Counter[str] = Counter()
        self.statements: list[Any] = []
        self._known: ChainMap[Hashable, Value] = ChainMap()
        self._entry_values: dict[Hashable, Value] = {}
        self._literals: dict[tuple[str, str], Value] = {}
        self._arguments = tirx.Var("buffers", _pointer_to(address := f"uint{8 * target.pointer_bytes}"))
        self._scratch = tirx.Var("scratch", _pointer_to("uint8"))
        self._table = _buffer(address, 1 << 20, target.pointer_bytes)
        self.declarations = [tirx.DeclBuffer(self._table, data=self._arguments)]
        self.task, self.tasks = (Value(self, tirx.Var(name, "int64"), DType("int64")) for name in ("task", "tasks"))
        self._status = self.scratch("int32", 1)

    def lanes(self, dtype: str) -> int:
        """How many values fill one vector register."""
        return 1 if self.plain else self.target.vector_bytes // DType(dtype).itemsize

    def counting_dtype(self, largest: Dim) -> str:
        """For numbers up to `largest`. A 32-bit CPU would hold an int64 in two registers, and call to divide it."""
        return "int32" if self.target.pointer_bytes == 4 and most(largest) < 2**31 else "int64"

    def unsigned(self, number: Value, largest: Dim) -> Value:
        """A number from 0 to `largest`, in the form that is quickest to divide."""
        is_short = isinstance(largest, SymbolicDim) and most(largest) < 2**31
        return number.cast(dtype := "int32" if is_short else self.counting_dtype(largest)).view(f"u{dtype}")

    def as_value(self, operand: Operand, dtype: str) -> Value:
        if isinstance(operand, Value):
            return operand
        if isinstance(operand, SymbolicDim):
            return self.at_entry(operand, lambda: self._sizes(operand)).cast(dtype)
        number = np.array(operand).astype(dtype).item()
        key = (dtype, repr(number))
        if key not in self._literals:
            self._literals[key] = Value(self, tirx.const(number, dtype), DType(dtype), literal=number)
        return self._literals[key]

    def align(self, *operands: Operand, lanes: int = 1) -> list[Value]:
        """The operands with one dtype and one number of lanes."""
        values = [operand for operand in operands if isinstance(operand, Value)]
        lanes = max(lanes, *(value.lanes for value in values))
        return [self.as_value(operand, values[0].dtype).spread(lanes) for operand in operands]

    def bind(self, expr: Any, dtype: str, lanes: int = 1) -> Value:
        """Compute a value here. It goes through a register, since TVM analyses each `Bind` and fails on vectors."""
        register = Register(self, dtype, lanes)
        register.assign(expr)
        return Value(self, register.contents(), DType(dtype), lanes)

    def once(self, key: Hashable, make: Callable[[], Value]) -> Value:
        """Reuse the value made for this key, if it is still in scope."""
        known = self._known.get(key)
        if known is None:
            known = self._known[key] = make()
        return known

    def at_entry(self, key: Hashable, make: Callable[[], Value]) -> Value:
        """Make a value before all loops. LLVM would not move a load there, as any store might change it."""
        if key not in self._entry_values:
            inner = self.statements, self._known
            self.statements, self._known = self.declarations, ChainMap()
            self._entry_values[key] = make()
            self.statements, self._known = inner
        return self._entry_values[key]

    def emit(self, node: Any, dtype: str, operands: Sequence[Value], *leading: Any, lanes: int | None = None) -> Value:
        width = lanes or max(operand.lanes for operand in operands)
        expressions = [operand.expr for operand in operands]
        return self.once((node, *leading, *operands), lambda: self.bind(node(*leading, *expressions), dtype, width))

    def intrinsic(self, name: str, dtype: str, lanes: int, *operands: Value) -> Value:
        return self.emit(
            tirx.call_llvm_pure_intrin, dtype, operands, vector_type(dtype, lanes), f"llvm.{name}", lanes=lanes
        )

    def shuffle(self, vectors: Sequence[Value], lanes: Sequence[int]) -> Value:
        """These lanes of the vectors laid end to end."""
        if len(vectors) == 1 and list(lanes) == list(range(vectors[0].lanes)):
            return vectors[0]
        # TVM wants at least as many lanes in as out.
        enough = list(vectors) * -(-len(lanes) // sum(vector.lanes for vector in vectors))
        return self.emit(_shuffle, vectors[0].dtype, enough, tuple(map(int, lanes)), lanes=len(lanes))

    def join(self, parts: Sequence[Value]) -> Value:
        return self.shuffle(parts, range(sum(part.lanes for part in parts)))

    def vector(self, numbers: Sequence[float], dtype: str) -> Value:
        return self.join([self.as_value(number, dtype) for number in numbers])

    def register(self, dtype: str, lanes: int, initial: Operand) -> Register:
        register = Register(self, dtype, lanes)
        register.set(initial)
        return register

    def _memory(self, address: Any, dtype: str, size: Dim) -> Memory:
        # Callers align a buffer to its element size and no more.
        buffer, pointer = _buffer(dtype, most(size), DType(dtype).itemsize), tirx.Var("pointer", _pointer_to(dtype))
        self.declarations += [
            tirx.Bind(pointer, tirx.reinterpret(pointer.ty, address)),
            tirx.DeclBuffer(buffer, data=pointer),
        ]
        return Memory(self, buffer, DType(dtype), pointer)

    def memory(self, tensor: Tensor) -> Memory:
        if tensor in self._in_scratch:
            return self._in_scratch[tensor]
        if tensor not in self.buffers:
            address = tirx.Cast("uint64", tirx.BufferLoad(self._table, [len(self.buffers)]))
            self.buffers[tensor] = self._memory(address, tensor.dtype.storage, tensor.size)
        return self.buffers[tensor]

    def keep_in_scratch(self, tensor: Tensor) -> None:
        self._in_scratch[tensor] = self.scratch(tensor.dtype.storage, tensor.size)

    def scratch_address(self, offset: int) -> Any:
        return self._status.address_of(0, offset)

    def scratch(self, dtype: str, size: Dim) -> Memory:
        address = tirx.reinterpret("uint64", self._scratch) + tirx.const(self.scratch_bytes, "uint64")
        self.scratch_bytes += -(-most(size) * DType(dtype).itemsize // SCRATCH_ALIGNMENT) * SCRATCH_ALIGNMENT
        return self._memory(address, dtype, size)

    @contextmanager
    def _block(self, wrap: Callable[[Any], Any]) -> Iterator[None]:
        outer, self.statements, self._known = self.statements, [], self._known.new_child()
        yield
        outer.append(wrap(_sequence(self.statements)))
        self.statements, self._known = outer, self._known.parents

    @contextmanager
    def loop(self, end: Operand, start: Operand = 0, is_rolled: bool = False) -> Iterator[Value]:
        """LLVM writes a short loop out, unless it `is_rolled`."""
        first = self.as_value(start, "int64")
        if not isinstance(end, Value) and not isinstance(start, Value) and end - start == 1:
            yield first
            return
        if is_rolled:
            end = (self.task >> 62) + end
        # A count that is known only at run time is a share of a buffer or of one range, so it fits an address.
        dtype = self.counting_dtype(0 if isinstance(end, Value | float) else end)
        count, steps = (self.as_value(end, "int64") - first).cast(dtype).expr, tirx.Var("i", dtype)
        with self._block(lambda body: tirx.For(steps, tirx.IntImm(dtype, 0), count, tirx.ForKind.SERIAL, body)):
            counter = Value(self, steps, DType(dtype)).cast("int64")
            yield counter if first.literal == 0 else counter + first

    @contextmanager
    def as_long_as(self, condition: Callable[[], Value]) -> Iterator[None]:
        holds = self.register("bool", 1, condition())
        with self._block(lambda body: tirx.While(holds.contents(), body)):
            yield
            holds.set(condition())

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self._block(lambda body: tirx.IfThenElse(condition.expr, body, None)):
            yield

    def fail_when(self, condition: Value, status: int) -> None:
        with self.when(condition):
            self._status.store(0, self.as_value(status, "int32"))

    def share(self, count: Dim, worthwhile_tasks: Dim) -> tuple[Value, Value]:
        """Where this task's share of `count` items starts and ends."""
        if self.block_origin:
            return self.as_value(0, "int64"), self.as_value(count, "int64")
        if not self.plain:
            self.max_tasks = maximum(self.max_tasks, minimum(*map(bound_from_dims, (count, worthwhile_tasks))))
        return self.task * count / self.tasks, (self.task + 1) * count / self.tasks

    def function(self) -> tirx.PrimFunc:
        body = _sequence([*self.declarations, *self.statements, tirx.Return(tirx.const(0, "int32"))])
        for text in self.imported_llvm.values():
            body = tirx.AttrStmt(0, "pragma_import_llvm", ir.StringImm(text), body)
        parameters = [self._arguments, self._scratch, self.task.expr, self.tasks.expr]
        return tirx.PrimFunc(parameters, body, ir.PrimType("int32"))


def _sequence(statements: list[Any]) -> Any:
    return tirx.SeqStmt(statements) if len(statements) > 1 else statements[0] if statements else tirx.Evaluate(0)
