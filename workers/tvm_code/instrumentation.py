"""Make a TIR function check each access that it makes. A fault ends its process, with a status that tells which.

Its vector loops then run lane by lane and its parallel loops backwards, so one whose passes depend on each other gives
other results than its library does.
"""

from typing import Any

from tvm import ir, tirx
from tvm_ffi import structural_map, structural_walk

from ops.backends.cpu.stock.lowering import after_passes, with_kind
from ops.library.stock import ENTRY, StockFunction

FIRST_STATUS, MAX_FAULTS = 10, 200
NO_PASS = -1
# Each gives back its index. In TIR, a check would repeat that, and nested reads would grow exponentially.
CHECKS = f"""
declare void @_exit(i32) noreturn

define i64 @in_bounds(i64 %at, i64 %span, i64 %size, i32 %status) alwaysinline {{
  %last = add i64 %at, %span
  %starts_inside = icmp ult i64 %at, %size
  %ends_inside = icmp ult i64 %last, %size
  %holds = and i1 %starts_inside, %ends_inside
  br i1 %holds, label %fine, label %fault
fault:
  call void @_exit(i32 %status)
  unreachable
fine:
  ret i64 %at
}}

define i64 @owned(i64 %at, ptr %owners, i64 %pass, i32 %writes, i32 %status) alwaysinline {{
  %place = getelementptr i64, ptr %owners, i64 %at
  %owner = load i64, ptr %place
  %is_free = icmp eq i64 %owner, {NO_PASS}
  %is_own = icmp eq i64 %owner, %pass
  %holds = or i1 %is_free, %is_own
  br i1 %holds, label %fine, label %fault
fault:
  call void @_exit(i32 %status)
  unreachable
fine:
  %claims = icmp ne i32 %writes, 0
  %next = select i1 %claims, i64 %pass, i64 %owner
  store i64 %next, ptr %place
  ret i64 %at
}}
"""
ACCESSES = (ir.TensorLoad, tirx.BufferStore)


def instrumented(function: StockFunction, host: Any) -> tuple[Any, dict[int, str]]:
    """With the fault that each status stands for. By then the buffers are flat, and as small as TVM makes them."""
    passed = list[str]()

    def is_past_flattening(name: str) -> bool:
        passed.append(name)
        return "FlattenBuffer" in passed[:-1]

    module, checks = after_passes(function, host, is_past_flattening), _Checks()
    body = structural_map(module[ENTRY].body, [(ACCESSES, checks.in_bounds), (ir.Call, checks.only_address)])
    body = structural_map(body, (tirx.For, checks.in_turn))
    body = tirx.AttrStmt(0, "pragma_import_llvm", ir.StringImm(CHECKS), body)
    module[ENTRY] = module[ENTRY].with_body(body).with_attr("global_symbol", ENTRY).without_attr("target")
    return module, dict(enumerate(checks.faults, FIRST_STATUS))


def _buffer_of(access: Any) -> Any:
    return access.buffer if isinstance(access, tirx.BufferStore) else access.source


def _at(access: Any, index: Any) -> Any:
    if isinstance(access, tirx.BufferStore):
        return tirx.BufferStore(access.buffer, access.value, [index])
    return tirx.BufferLoad(access.source, [index])


def _wide(value: Any) -> Any:
    return tirx.const(value, "int64") if isinstance(value, int) else value.astype("int64")


class _Checks:
    def __init__(self) -> None:
        self.faults: list[str] = []
        self._unchecked: dict[Any, Any] = {}

    def _checked(self, check: str, fault: str, index: Any, *more: Any) -> Any:
        if fault not in self.faults and len(self.faults) < MAX_FAULTS:
            self.faults.append(fault)
        status = FIRST_STATUS + (self.faults.index(fault) if fault in self.faults else MAX_FAULTS)
        return tirx.call_extern("int64", check, _wide(index), *more, status).astype(str(index.ty.dtype))

    def in_bounds(self, access: Any) -> Any:
        buffer, index = _buffer_of(access), access.indices[0]
        is_ramp = isinstance(index, tirx.Ramp)
        if len(access.indices) > 1 or not (is_ramp or index.ty.is_scalar()):
            return access
        fault = f'{"writes" if isinstance(access, tirx.BufferStore) else "reads"} outside its buffer "{buffer.name}"'
        first, span = (index.base, index.stride * (index.lanes - 1)) if is_ramp else (index, 0)
        first = self._checked("in_bounds", fault, first, _wide(span), _wide(buffer.shape[0]))
        checked = _at(access, tirx.Ramp(first, index.stride, index.lanes) if is_ramp else first)
        self._unchecked[checked] = access
        return checked

    def only_address(self, call: Any) -> Any:
        """To take an address past the end, as for a prefetch, is no access."""
        is_address = getattr(call.op, "name", "").endswith(".address_of") and call.args[0] in self._unchecked
        return tirx.address_of(self._unchecked[call.args[0]]) if is_address else call

    def in_turn(self, loop: Any) -> Any:
        if loop.kind != tirx.ForKind.PARALLEL:
            return with_kind(loop, tirx.ForKind.SERIAL)
        turn = tirx.Var("turn", loop.loop_var.ty)
        body, before = self._with_owners(loop.body, _wide(turn))
        body = tirx.SeqStmt([tirx.Bind(loop.loop_var, loop.min + loop.extent - 1 - turn), body])
        backwards = tirx.For(turn, tirx.const(0, str(turn.ty.dtype)), loop.extent, tirx.ForKind.SERIAL, body)
        return tirx.SeqStmt([*before, backwards]) if before else backwards

    def _with_owners(self, body: Any, turn: Any) -> tuple[Any, list[Any]]:
        """In a buffer that the passes both read and write, an element belongs to the pass that first writes it."""
        written, read, private = dict[Any, None](), set[Any](), set[Any]()
        notes = [
            (tirx.BufferStore, lambda store: written.setdefault(store.buffer)),
            (ir.TensorLoad, lambda load: read.add(load.source)),
            ((tirx.AllocBuffer, tirx.DeclBuffer), lambda made: private.add(made.buffer)),
        ]
        structural_walk(body, notes)
        shared = (each for each in written if each in read and each not in private and len(each.shape) == 1)
        owners = {each: tirx.decl_buffer(each.shape, "int64", each.name, layout=None) for each in shared}

        def owned(access: Any) -> Any:
            buffer, index = _buffer_of(access), access.indices[0]
            # Without a check of its bounds, it only gives an address.
            if buffer not in owners or not index.ty.is_scalar() or not _calls_a_check(index):
                return access
            fault = f'has a parallel loop whose passes share an element of "{buffer.name}"'
            writes = int(isinstance(access, tirx.BufferStore))
            return _at(access, self._checked("owned", fault, index, owners[buffer].data, turn, writes))

        before = []
        for each in owners.values():
            at = tirx.Var("at", each.shape[0].ty)
            cleared = tirx.BufferStore(each, _wide(NO_PASS), [at])
            before += [tirx.AllocBuffer(each), tirx.For(at, at * 0, each.shape[0], tirx.ForKind.SERIAL, cleared)]
        return structural_map(body, (ACCESSES, owned)), before


def _calls_a_check(index: Any) -> bool:
    return isinstance(index.value if isinstance(index, tirx.Cast) else index, ir.Call)
