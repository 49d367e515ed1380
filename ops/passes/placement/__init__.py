"""Choose where each call of a graph runs, and build the parts into one program."""

from ops.passes.placement.choices import choose_kernels
from ops.passes.placement.programs import build_program

__all__ = ["build_program", "choose_kernels"]
