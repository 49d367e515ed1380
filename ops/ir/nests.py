"""The loop IR: nests of loops over flat addresses."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from ops.ir.dimensions import Dim
from ops.ir.expressions import Access, Expr
from ops.ir.indices import Axis
from ops.ir.stages import Scan


@dataclass(frozen=True)
class Loop:
    """Runs an axis, past its own extent when the axes outside it were merged in."""

    axis: Axis
    extent: Dim


@dataclass(frozen=True)
class Block:
    """A loop around several nests. Each step takes `height` rows, from row `first`."""

    first: Axis
    height: Dim

    @property
    def extent(self) -> Dim:
        return self.first.extent + self.height - 1


@dataclass(frozen=True)
class Nest:
    """`output = value` at each point of `loops`, where the `reduced` leaf combines `source` over `reduce_loops`."""

    loops: list[Loop]
    output: Access
    value: Expr
    combine: str | None = None
    reduce_loops: list[Loop] = field(default_factory=list)
    source: Expr | None = None
    scan: Scan | None = None
    scan_loop: Loop | None = None
    blocks: tuple[Block, ...] = ()
    # Whether its output holds only one block.
    is_local: bool = False

    @property
    def points(self) -> Dim:
        return math.prod(loop.extent for loop in self.loops)

    @property
    def depth(self) -> Dim:
        return math.prod(loop.extent for loop in self.reduce_loops)
