"""Turn a stored stage, with all that is fused into it, into loop nests over flat addresses."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

from ops.ir.dimensions import Dim, clamped, exact_quotient, is_static, least, most, never_exceeds, typical
from ops.ir.expressions import Access, Expr, expr, indices, literal, loads
from ops.ir.indices import Axis, Clamped, Index, Quotient, flat_address, linear_form
from ops.ir.nests import Loop, Nest
from ops.ir.stages import Stage
from ops.ir.storage import Box, Storage, whole

MAX_PIECES = 4096
# Each comparison, as `sign * (a - b) + bias < 0`.
ORDERINGS = {"less": (1, 0), "less_equal": (1, -1), "greater": (-1, 0), "greater_equal": (-1, -1)}


@dataclass(frozen=True)
class _Span:
    """The part of one dimension that a piece covers: `start` plus a mixed-radix number over `axes`."""

    start: Dim
    axes: tuple[Axis, ...]
    # What a sliding tile's part lies within, which could not be proved from its own ends.
    limits: tuple[Dim, Dim] | None = None

    def index(self) -> Index:
        digits = [Index.of(axis) for axis in self.axes]
        extents = tuple(axis.extent for axis in self.axes)
        index = Index.of(self.start) + flat_address(digits, extents, tuple(range(len(digits))))
        return replace(index, low=self.limits[0], high=self.limits[1]) if self.limits else index


class _Cut(Exception):
    """A condition is constant on each side of `at`, so two pieces need no branch."""

    def __init__(self, axis: Axis, at: Dim) -> None:
        self.axis, self.at = axis, at


def nests_of(
    root: Stage, reduction: Stage | None, box: Box, storages: Mapping[Stage, Storage], origin: Sequence[Index] = ()
) -> list[Nest]:
    """The nests that compute a box of the root, counted from `origin`. A stage not in `storages` has its own buffer."""
    schedule = reduction and reduction.schedule
    keeps_axes = bool(schedule and schedule.keeps_axes)
    reduced = reduction.reduce_shape if reduction else ()
    parts = zip(box + whole(reduced), (*root.shape, *reduced), strict=True)
    pending = [[_Span(r.start, (Axis(r.size),), (0, extent - 1) if r.slides else None) for r, extent in parts]]
    nests: list[Nest] = []
    while pending:
        spans = pending.pop()
        may_reshape = root.scan is None and not keeps_axes
        may_cut = may_reshape and reduction is None and len(nests) + len(pending) < MAX_PIECES
        inliner = _Inliner(reduction, {span.axes[0]: span for span in spans} if may_cut else {}, storages)
        point = [span.index() + origin[at] if at < len(origin) else span.index() for at, span in enumerate(spans)]
        try:
            value = inliner.element(root, point[: len(root.shape)])
            source = inliner.body(reduction, point) if reduction else None
        except _Cut as cut:
            pending += reversed(_cut(spans, cut))
            continue
        split = _split(spans, source or value) if may_reshape else None
        if split:
            pending.append(split)
            continue
        output = inliner.access(root, point[: len(root.shape)])
        if reduction and keeps_axes:
            loops, rank = [Loop(span.axes[0], span.axes[0].extent) for span in spans], len(root.shape)
            nests.append(Nest(loops[:rank], output, value, reduction.combine, loops[rank:], source))
        elif value.op != "load" or value.data != output:  # Otherwise the piece is in its place already.
            nests.append(_assemble(root, reduction, spans, output, value, source))
    return nests


def _cut(spans: list[_Span], cut: _Cut) -> list[list[_Span]]:
    own = next(span for span in spans if span.axes[0] is cut.axis)
    if own.limits:
        at, edge = clamped(cut.at, 0, cut.axis.extent), own.start + cut.at
        before = _Span(own.start, (Axis(at),), (own.limits[0], edge - 1))
        after = _Span(own.start + at, (Axis(cut.axis.extent - at),), (edge, own.limits[1]))
        return [[part if span is own else span for span in spans] for part in (before, after)]

    def piece(first: Dim, end: Dim) -> list[_Span]:
        return [
            _Span(span.start + first * span.index().stride(cut.axis), (Axis(end - first), *span.axes[1:]))
            if span.axes[0] is cut.axis
            else span
            for span in spans
        ]

    return [piece(0, cut.at), piece(cut.at, cut.axis.extent)]


def _split(spans: list[_Span], value: Expr) -> list[_Span] | None:
    """Split an axis where the value divides it, which turns tiling, upsampling and reshaping into strides."""
    for quotient in (atom for index in indices(value) for atom, _ in index.parts if isinstance(atom, Quotient)):
        for axis, stride in quotient.dividend.parts:
            if not isinstance(axis, Axis) or not any(axis in span.axes for span in spans):
                continue
            inner = exact_quotient(quotient.divisor, abs(stride))
            outer = inner and exact_quotient(axis.extent, inner)
            if inner and outer and 1 not in (inner, outer) and min(least(inner), least(outer)) >= 0:
                halves = {axis: (Axis(outer), Axis(inner))}
                return [replace(s, axes=tuple(new for x in s.axes for new in halves.get(x, (x,)))) for s in spans]
    return None


def _assemble(
    root: Stage, reduction: Stage | None, spans: list[_Span], output: Access, value: Expr, source: Expr | None
) -> Nest:
    rank = len(root.shape)
    forms = [output.address, *indices(value, *([source] if source else []))]
    if root.scan:
        (axis,) = spans[root.scan.axis].axes
        others = [spans[position].axes[0] for position in root.order if position != root.scan.axis]
        return Nest(_merge(others, forms), output, value, scan=root.scan, scan_loop=Loop(axis, axis.extent))
    loops = _merge([axis for position in root.order for axis in spans[position].axes], forms)
    if reduction is None or source is None:
        return Nest(loops, output, value)
    # Walk the largest operand in the order that it lies in memory.
    largest = max(
        loads(source), key=lambda access: (access.buffer.value is None, typical(access.buffer.size)), default=output
    )
    inner = sorted((axis for span in spans[rank:] for axis in span.axes), key=lambda a: -reach(largest.address, a))
    return Nest(loops, output, value, reduction.combine, _merge(inner, forms), source)


def reach(address: Index, axis: Axis) -> int:
    """How far a step along the axis moves an address, also from inside a clamp."""
    clamps = ((atom, factor) for atom, factor in address.parts if isinstance(atom, Clamped))
    inside = sum(typical(abs(factor * index.stride(axis))) for atom, factor in clamps for index in indices(atom.expr))
    return typical(abs(address.stride(axis))) + inside


def _merge(axes: list[Axis], forms: list[Index]) -> list[Loop]:
    """Join neighbouring axes where every index runs straight on from one to the next."""
    loops: list[Loop] = []
    for axis in (axis for axis in axes if axis.extent != 1):
        if loops and all(form.stride(loops[-1].axis) == form.stride(axis) * axis.extent for form in forms):
            loops[-1] = Loop(axis, loops[-1].extent * axis.extent)
        else:
            loops.append(Loop(axis, axis.extent))
    return loops


@dataclass
class _Inliner:
    reduction: Stage | None
    cuttable: dict[Axis, _Span]
    storages: Mapping[Stage, Storage]
    elements: dict[tuple[Stage, tuple[Index, ...]], Expr] = field(default_factory=dict)

    def element(self, stage: Stage, point: list[Index]) -> Expr:
        """The stage's value at a point, before it is rounded to its dtype."""
        if stage is self.reduction:
            return expr("reduced", stage.dtype.arithmetic)
        key = (stage, tuple(point))
        if key not in self.elements:
            self.elements[key] = self.body(stage, point)
        return self.elements[key]

    def access(self, stage: Stage, point: list[Index]) -> Access:
        storage = self.storages.get(stage) or Storage.own(stage)
        return Access(storage.buffer, storage.address(point))

    def body(self, stage: Stage, point: list[Index]) -> Expr:
        assert stage.body is not None
        return _as_expr(self._value(stage.body, point, False, {}), stage.body.dtype)

    def _value(
        self, node: Expr, point: list[Index], guarded: bool, seen: dict[tuple[Expr, bool], Expr | Index]
    ) -> Expr | Index:
        def operand(position: int, guard: bool = guarded) -> Expr | Index:
            key = (node.args[position], guard)
            if key not in seen:
                seen[key] = self._value(key[0], point, guard, seen)
            return seen[key]

        if node.op == "axis":
            return point[node.data]
        if node.op in ("constant", "size"):
            return Index.of(node.data) if node.dtype in ("int32", "int64") else node
        if node.op in ("where", "logical_and", "logical_or"):
            first = operand(0)
            if isinstance(first, Expr) and first.op == "constant":
                if node.op == "where":
                    return operand(1 if first.data else 2)
                return operand(1) if bool(first.data) == (node.op == "logical_and") else first
            values = [first, *(operand(at, guarded or node.op == "where") for at in range(1, len(node.args)))]
        else:
            values = [operand(position) for position in range(len(node.args))]
        if node.op == "read":
            return self._read(node.data, values, guarded)
        if node.op == "in_range":
            return _claimed(*values)
        pure = [value for value in values if isinstance(value, Index)]
        result = self._on_indices(node, pure) if len(pure) == len(values) else None
        arguments = (_as_expr(value, arg.dtype) for value, arg in zip(values, node.args, strict=True))
        return result or expr(node.op, node.dtype, *arguments)

    def _on_indices(self, node: Expr, values: list[Index]) -> Expr | Index | None:
        if node.op == "cast":
            return values[0] if node.dtype == "int64" else None
        if len(values) != 2:
            return None
        a, b = values
        if node.op in ORDERINGS:
            sign, bias = ORDERINGS[node.op]
            holds = self._is_negative((a - b) * sign + Index.of(bias))
            return None if holds is None else literal(holds, "bool")
        return linear_form(node.op, a, b)

    def _is_negative(self, index: Index) -> bool | None:
        if most(index.high) < 0 or least(index.low) >= 0:
            return most(index.high) < 0
        if len(index.parts) == 1:
            axis, stride = index.parts[0]
            if isinstance(axis, Axis) and axis in self.cuttable and is_static(stride):
                at = -(index.offset // stride) if stride > 0 else index.offset // -stride + 1
                if limits := (span := self.cuttable[axis]).limits:
                    edge = span.start + at
                    is_inside = never_exceeds(limits[0] + 1, edge) and never_exceeds(edge, limits[1])
                    if is_inside and abs(stride) == len(span.axes) == 1:
                        raise _Cut(axis, at)
                elif least(at) >= 0 and never_exceeds(at, axis.extent) and at not in (0, axis.extent):
                    raise _Cut(axis, at)
        return None

    def _read(self, stage: Stage, values: list[Expr | Index], guarded: bool) -> Expr:
        dtype = stage.dtype.arithmetic
        if not stage.size:
            return literal(0, dtype)
        point = [_in_range(value, extent, guarded) for value, extent in zip(values, stage.shape, strict=True)]
        if stage.buffer is None:
            value = self.element(stage, point)
            if stage.dtype == "float16" and value.op not in ("load", "to_float16"):
                value = expr("to_float16", dtype, value)
            checked = (index for index, given in zip(point, values, strict=True) if index is not given and not guarded)
            return reduce(_still_checking, checked, value)
        access = self.access(stage, point)
        if stage.buffer.value is not None and access.address.is_number:
            return literal(stage.buffer.value.flat[access.address.offset].item(), dtype)
        return expr("load", dtype, data=access)


def _as_expr(value: Expr | Index, dtype: str) -> Expr:
    if isinstance(value, Expr):
        return value
    return literal(value.offset, dtype) if value.is_number else expr("index", dtype, data=value)


def _claimed(index: Expr | Index, size: Expr | Index) -> Expr | Index:
    return index.within(0, size.high - 1) if isinstance(index, Index) and isinstance(size, Index) else index


def _in_range(value: Expr | Index, extent: Dim, guarded: bool) -> Index:
    """No read leaves its tensor: an index is proved to be in range, or clamped."""
    if isinstance(value, Index) and least(value.low) >= 0 and never_exceeds(value.high + 1, extent):
        return value
    # Under a condition the clamped read is a discarded one. Elsewhere it means that the caller's data is wrong.
    return Index.of(Clamped(_as_expr(value, "int64"), extent, checked=not guarded))


def _still_checking(value: Expr, clamped: Index) -> Expr:
    """A wrong index fails the run even where the value does not depend on it, as along a broadcast axis."""
    ((atom, _),) = clamped.parts
    if any(atom in index.atoms() for index in indices(value)):
        return value
    return expr(
        "where", value.dtype, expr("less", "bool", _as_expr(clamped, "int64"), literal(0, "int64")), value, value
    )
