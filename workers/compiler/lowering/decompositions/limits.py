"""How far a native build unrolls."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from opforge.errors import InputError

MAX_PASSES = 4096
MAX_UNROLLED_NODES = 100_000

_enclosing_passes = ContextVar("enclosing_passes", default=1)


def check_passes(passes: int, nodes_a_pass: int = 1) -> None:
    """A loop within others counts once for each of their passes."""
    total = passes * _enclosing_passes.get()
    if total > MAX_PASSES:
        problem = f"takes more than {MAX_PASSES} passes"
    elif total * nodes_a_pass > MAX_UNROLLED_NODES:
        problem = f"unrolls to more than {MAX_UNROLLED_NODES} nodes"
    else:
        return
    raise InputError("unsupported_ops", f"it {problem}, the limit of a native build; use a shorter input")


@contextmanager
def unrolling(passes: int, nodes_a_pass: int) -> Iterator[None]:
    check_passes(passes, nodes_a_pass)
    token = _enclosing_passes.set(_enclosing_passes.get() * passes)
    try:
        yield
    finally:
        _enclosing_passes.reset(token)
