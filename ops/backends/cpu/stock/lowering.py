"""Run TVM's own passes on a function, and give it plain pointers in place of what TVM's runtime would bring."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import ir, tirx
from tvm_ffi import structural_map, structural_walk

from opforge.dtypes import DType
from opforge.errors import InputError
from ops.ir.storage import ALIGNMENT, aligned
from ops.library.stock import ENTRY, StockFunction

# Where the runtime's `Pool` lies in the scratch space, and the numbers of two of its int64s.
POOL_OFFSET, THREADS_FIELD, STRIDE_FIELD = 8, 2, 3
# They need the pointers that the packed calling convention would have made.
AFTER_POINTERS = ("FP8StorageLegalize", "BF16StorageLegalize")
CPU_DEVICE = 1
# Stands for TVM's call that frees a buffer, until LLVM has optimised. With no call there, LLVM sinks a tile's last
# stores out of the parallel loop, and then spills more in the innermost loop than it does for stock TVM.
RELEASE = "opforge.release"


@dataclass(frozen=True)
class Lowered:
    """Its entry is `int f(Pool *, char *workspace, buffers...)`. Each task also has `task_bytes` of scratch space."""

    module: Any
    workspace_bytes: int
    task_bytes: int
    max_tasks: int


def refusal(function: StockFunction, problem: str, code: str = "bad_source") -> InputError:
    return InputError(code, f"{function.name} {problem}")


def skipping(skips: Callable[[str], bool]) -> Any:
    """A context in which TVM leaves out the passes that this picks by name."""

    @tvm.instrument.pass_instrument
    class Skipper:
        def should_run(self, module: Any, info: Any) -> bool:
            return not skips(info.name.rpartition(".")[2])

    return tvm.transform.PassContext(instruments=[Skipper()])


def after_passes(function: StockFunction, llvm: Any, skips: Callable[[str], bool]) -> Any:
    """The module after TVM's default pipeline, less the passes that it `skips`."""
    loops = list[Any]()
    structural_walk(function.module[ENTRY].body, (tirx.For, loops.append))
    tags = (getattr(each.thread_binding, "thread_tag", "") for each in loops)
    for tag in (tag for tag in tags if "Idx" in tag):
        problem = f"binds a loop to a GPU's {tag}, and a schedule runs on the CPU"
        raise refusal(function, f"{problem}; return its tensors to get our schedules for a GPU", "unsupported_ops")
    # With no symbol, a function keeps the C calling convention.
    private = {
        name: each.without_attr("global_symbol").with_attr("target", llvm.with_host(llvm))
        for name, each in function.module.functions.items()
    }
    with llvm, skipping(skips):
        return tirx.get_tir_pipeline("default")[0](tvm.IRModule(private))


def lower(function: StockFunction, symbol: str, llvm: Any) -> Lowered:
    module = after_passes(function, llvm, AFTER_POINTERS.__contains__)
    pool, workspace = tirx.Var("pool", _pointer_to("int64")), tirx.Var("workspace", _pointer_to("uint8"))
    module[ENTRY] = _on_pointers(
        module[ENTRY], [pool, workspace], _dense_layouts(function, module[ENTRY].params)
    ).with_attr("global_symbol", symbol)
    # An entry would get a second, packed form.
    module[ENTRY] = module[ENTRY].without_attr("tirx.is_entry_func")
    for name in (*AFTER_POINTERS, "LowerTVMBuiltin"):
        module = getattr(tirx.transform, name)()(module)

    fields = tirx.decl_buffer((STRIDE_FIELD + 1,), "int64", "fields", data_alignment=8, layout=None)
    task_bytes, extents = [0], [1]

    def in_tasks(loop: Any) -> Any:
        if loop.kind != tirx.ForKind.PARALLEL:
            return loop
        task, dtype = tirx.Var("task", "int32"), loop.loop_var.ty.dtype
        start = task.astype("int64") * fields[STRIDE_FIELD] + (ALIGNMENT - POOL_OFFSET)
        body, size = _with_memory(function, structural_map(loop.body, (tirx.For, _unnested)), pool, start)
        task_bytes.append(size)
        extents.append(int(loop.extent) if isinstance(loop.extent, tirx.IntImm) else 2**31 - 1)
        threads, extent = fields[THREADS_FIELD], loop.extent.astype("int64")
        first, end = (tirx.truncdiv(each.astype("int64") * extent, threads).astype(dtype) for each in (task, task + 1))
        step = tirx.Var("step", dtype)
        body = tirx.SeqStmt([tirx.Bind(loop.loop_var, loop.min + first + step), body])
        share = tirx.For(step, tirx.const(0, dtype), end - first, tirx.ForKind.SERIAL, body)
        return tirx.For(task, 0, threads.astype("int32"), tirx.ForKind.PARALLEL, share)

    body = structural_map(module[ENTRY].body, (tirx.For, _outermost(in_tasks)), order="pre")
    body, workspace_bytes = _with_memory(function, body, workspace, tirx.const(0, "int64"))
    module[ENTRY] = module[ENTRY].with_body(tirx.SeqStmt([tirx.DeclBuffer(fields, data=pool), body]))
    return Lowered(tirx.transform.LowerIntrin()(module), workspace_bytes, max(task_bytes), max(extents))


def _outermost(change: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A map from the top down goes on into what it has just made."""
    made = set[Any]()

    def once(loop: Any) -> Any:
        if loop.loop_var in made:
            return loop
        changed = change(loop)
        made.add(changed.loop_var)
        return changed

    return once


def with_kind(loop: Any, kind: Any, body: Any = None) -> Any:
    return tirx.For(loop.loop_var, loop.min, loop.extent, kind, body or loop.body, None, loop.annotations, loop.step)


def _unnested(loop: Any) -> Any:
    """The outer loop has all the threads."""
    return with_kind(loop, tirx.ForKind.SERIAL) if loop.kind == tirx.ForKind.PARALLEL else loop


def _pointer_to(dtype: Any) -> Any:
    return ir.PointerType(ir.PrimType(str(dtype)))


def _dense_layouts(function: StockFunction, buffers: Sequence[Any]) -> list[Any]:
    """Values for the offsets and the strides that a buffer leaves to its caller."""
    bindings = {}
    for buffer in buffers:
        shape = list(map(int, buffer.shape))
        dense = [0, *(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))]
        for own, value in zip([buffer.elem_offset, *buffer.strides], dense, strict=False):
            if isinstance(own, ir.Var):
                bindings[own] = tirx.Bind(own, tirx.const(value, str(own.ty.dtype)))
            elif not isinstance(own, tirx.IntImm) or own.value != value:
                raise refusal(function, f'gives "{buffer.name}" strides or an offset, and a port is dense; drop them')
    return list(bindings.values())


def _on_pointers(function: Any, leading: list[Any], bindings: list[Any]) -> Any:
    """TVM takes its arguments to be aligned to 64 bytes, and ours are only to their element size."""
    pointers = [tirx.Var(f"buffer{n}", _pointer_to(each.dtype)) for n, each in enumerate(function.params)]
    declared = [tirx.DeclBuffer(buffer, data=at) for buffer, at in zip(function.params, pointers, strict=True)]
    body = tirx.SeqStmt([*bindings, *declared, function.body, tirx.Return(tirx.const(0, "int32"))])
    views: dict[Any, Any] = {}

    def unaligned(statement: Any) -> Any:
        own, element = statement.buffer.ty, DType(str(statement.buffer.dtype).partition("x")[0])
        layout = (own.shape, own.strides, own.elem_offset, element.itemsize, own.offset_factor, own.layout)
        kind = tirx.BufferType(own.dtype, own.storage_scope, *layout, own.allocated_addr)
        views[statement.buffer] = tirx.Var(statement.buffer.name, kind)
        return statement

    structural_map(body, (tirx.DeclBuffer, unaligned))
    body = structural_map(body, (tirx.Var, lambda var: views.get(var, var)))
    for key, value in (("device_id", 0), ("device_type", CPU_DEVICE)):
        body = tirx.AttrStmt(0, key, tirx.const(value, "int32"), body)
    return tirx.PrimFunc([*leading, *pointers], body, ir.PrimType("int32"), function.attrs)


def _with_memory(function: StockFunction, body: Any, base: Any, start: Any) -> tuple[Any, int]:
    """With fixed places, from `start` bytes past `base`, for what it would ask TVM's runtime for. And their size."""
    size = 0

    def placed(call: Any) -> Any:
        nonlocal size
        name = getattr(call.op, "name", "").rpartition(".")[2]
        if name == "TVMBackendFreeWorkspace":
            return tirx.call_extern("int32", RELEASE, call.args[2])
        if name != "TVMBackendAllocWorkspace":
            return call
        wanted = tvm.sym.Analyzer().simplify(call.args[2])
        if not isinstance(wanted, tirx.IntImm):
            raise refusal(function, "allocates a buffer whose size only a run knows; give it its largest size")
        at, size = start + tirx.const(size, "int64"), size + aligned(int(wanted))
        return tirx.handle_add_byte_offset(base, at)

    return structural_map(body, (ir.Call, placed)), size
