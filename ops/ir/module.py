"""What the passes between a graph and a device's code work on."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from opforge.graph import Call, Graph
from opforge.plugin import Kernel, Target
from ops.ir.nests import Nest
from ops.ir.stages import Stage
from ops.ir.storage import Alias, Box


@dataclass(frozen=True)
class TileGroup:
    """Stages that are computed tile by tile. Only the last outlives the group, and the tiles are its parts."""

    stages: tuple[Stage, ...]
    tiles: tuple[Box, ...] = ()


@dataclass
class LoopFunction:
    """The nests of `points` elements of one stored stage, or those of several stages that share a loop over rows.

    An extern kernel has no nests.
    """

    stages: list[Stage]
    nests: list[Nest]
    points: int


Task = list[LoopFunction]


@dataclass
class Module:
    """One device's part of a graph. The passes fill in its fields from top to bottom."""

    part: Graph
    # The same, with what the device keeps for its later parts among the outputs.
    graph: Graph
    kernels: Mapping[Call, Kernel]
    target: Target
    # The most buffers that one function may read, where the device has a limit.
    max_buffers: int | None = None
    # Those that compute, producers first, and the stage of each of the graph's results.
    stages: list[Stage] = field(default_factory=list)
    outputs: list[Stage] = field(default_factory=list)
    # The stages that are stored, in running order, each with the reduction that it finishes, if any.
    roots: dict[Stage, Stage | None] = field(default_factory=dict)
    aliases: dict[Stage, Alias] = field(default_factory=dict)
    # The roots that read each root.
    readers: dict[Stage, set[Stage]] = field(default_factory=dict)
    row_groups: list[list[Stage]] = field(default_factory=list)
    tile_groups: list[TileGroup] = field(default_factory=list)
    # They run one after another, and the tasks of each may run side by side.
    regions: list[list[Task]] = field(default_factory=list)

    def functions(self) -> Iterator[LoopFunction]:
        return (function for region in self.regions for task in region for function in task)
