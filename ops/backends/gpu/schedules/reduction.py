"""Reductions: a work-item for each window, lanes of a work-group for longer ones, and many groups for the longest."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

from ops.backends.cpu.schedules.loops import ceil_div
from ops.backends.gpu.code import GROUP_SIZE, Code
from ops.backends.gpu.emitter import Emitter, Places
from ops.backends.gpu.schedules.loops import Packer, finish, in_two_passes, next_power_of_two, stride_along, unravel
from ops.backends.gpu.schedules.totals import Total
from ops.ir.indices import Axis
from ops.ir.nests import Loop, Nest

# Work-items that keep a large GPU busy.
ENOUGH_ITEMS = 1 << 16
# This many neighbours read memory together.
WARP = 32
MAX_UNROLLED_TERMS = 49
# A lane takes at least this many terms, and at most so many before another pass pays, or rounding errors pile up.
MIN_RUN, MIN_RUN_FOR_PASS, MAX_RUN = 4, 64, 512


def lies_along_terms(nest: Nest) -> bool:
    """Whether neighbours in memory are terms of one point, and not one term of several points."""
    assert nest.source is not None
    return stride_along(nest.source, nest.reduce_loops) <= stride_along(nest.source, nest.loops)


def with_packed_source(nest: Nest, packer: Packer) -> tuple[Nest, bool]:
    """And whether lanes should run along the terms, as the largest variable tensor does."""
    assert nest.source is not None
    along_terms = lies_along_terms(nest)
    order = [*nest.loops, *nest.reduce_loops] if along_terms else [*nest.reduce_loops, *nest.loops]
    return replace(nest, source=packer.pack(nest.source, order)), along_terms


def reduction(nest: Nest, along_terms: bool) -> list[Code]:
    if nest.depth <= (WARP // 2 if along_terms else MAX_UNROLLED_TERMS):
        return [serial(nest)]
    wanted = max(ENOUGH_ITEMS // nest.points, WARP * along_terms, ceil_div(nest.depth, MAX_RUN))
    room = GROUP_SIZE if along_terms else GROUP_SIZE // min(next_power_of_two(int(nest.points)), WARP)
    lanes = min(next_power_of_two(min(wanted, nest.depth // MIN_RUN)), room)
    run = ceil_div(nest.depth, lanes)
    shares = min(ceil_div(wanted, lanes), run // (MIN_RUN_FOR_PASS // 4)) if run > MIN_RUN_FOR_PASS else 1
    if lanes * shares == 1:
        return [serial(nest)]
    share = Loop(Axis(shares), shares)
    first, second = in_two_passes(nest, share)
    return [_in_lanes(first, share, lanes, along_terms), *(reduction(second, nest.points == 1) if second else ())]


def serial(nest: Nest) -> Code:
    assert nest.combine and nest.source
    code = Code(ceil_div(nest.points, GROUP_SIZE))
    point = f"group * {GROUP_SIZE} + item"
    with code.each_item(), code.block(f"if ({point} < {nest.points})"):
        places, total = unravel(code, point, nest.loops), Total(code, nest.combine, nest.source.dtype)
        with ExitStack() as loops:
            unroll = nest.depth <= MAX_UNROLLED_TERMS
            inner = {
                each.axis: loops.enter_context(code.loop(int(each.extent), unroll=unroll)) for each in nest.reduce_loops
            }
            total.take_term(Emitter(code, places | inner), nest.source)
        finish(code, nest, places, total.value)
    return code


def _in_lanes(nest: Nest, share: Loop, lanes: int, along_terms: bool) -> Code:
    points = GROUP_SIZE // lanes
    code = Code(ceil_div(nest.points, points) * share.extent)
    own, lane = (f"item / {lanes}", f"item % {lanes}") if along_terms else (f"item % {points}", f"item / {points}")
    point, part = f"group / {share.extent} * {points} + {own}", code.let("int", f"group % {share.extent}")

    def locate() -> Places:
        # An item past the end repeats the last point, since it must reach the barriers.
        return {**unravel(code, f"min({point}, {nest.points - 1})", nest.loops), share.axis: part}

    total = strided_total(code, nest, locate, f"{part} * {lanes} + {lane}", lanes * share.extent)
    total.join(lane, lanes, 1 if along_terms else points)
    with code.each_item(), code.block(f"if ({lane} == 0 && {point} < {nest.points})"):
        finish(code, nest, locate(), total.value)
    return code


def strided_total(code: Code, nest: Nest, locate: Callable[[], Places], first: str, step: int) -> Total:
    """Of each item, at the point that `locate` writes the code for."""
    assert nest.combine and nest.source
    kept = f"{code.kept(nest.source.dtype, 1)}[0]"
    with code.each_item():
        places, total = locate(), Total(code, nest.combine, nest.source.dtype)
        with code.loop(int(nest.depth), first, step) as number:
            total.take_term(Emitter(code, {**places, **unravel(code, number, nest.reduce_loops)}), nest.source)
        code.line(f"{kept} = {total.value};")
    return Total(code, nest.combine, nest.source.dtype, kept)
