"""A work-item for each point, or for each line of a scan."""

from collections.abc import Sequence
from itertools import accumulate

from ops.backends.cpu.schedules.loops import ceil_div
from ops.backends.gpu.code import GROUP_SIZE, Code
from ops.backends.gpu.emitter import Emitter, Places
from ops.backends.gpu.schedules.loops import finish, unravel
from ops.backends.gpu.schedules.totals import Total
from ops.ir.nests import Nest


def pointwise(nests: Sequence[Nest]) -> Code:
    """Each nest has whole work-groups of the launch."""
    *firsts, groups = accumulate((ceil_div(nest.points, GROUP_SIZE) for nest in nests), initial=0)
    code = Code(groups)
    for first, nest in zip(firsts, nests, strict=True):
        with code.each_item():
            point = code.let("uint32", f"(uint32)(group - {first}) * {GROUP_SIZE} + item")
            with code.block(f"if ({point} < {nest.points})"):
                (_scan if nest.scan else finish)(code, nest, unravel(code, point, nest.loops))
    return code


def _scan(code: Code, nest: Nest, places: Places) -> None:
    """In order, so that it rounds as NumPy's does."""
    assert nest.scan is not None and nest.scan_loop is not None
    total, length = Total(code, nest.scan.combine, nest.value.dtype), int(nest.scan_loop.extent)
    with code.loop(length) as step:
        position = f"{length - 1} - {step}" if nest.scan.reverse else step
        emitter = Emitter(code, {**places, nest.scan_loop.axis: position})
        before = total.value.new(total.value.text)
        total.take(emitter.value(nest.value))
        emitter.store(nest.output, before if nest.scan.exclusive else total.value)
