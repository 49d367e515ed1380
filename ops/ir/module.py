"""What the passes between a graph and a device's code work on."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from opforge.graph import Call, Graph, Tensor
from opforge.plugin import Kernel, Target
from ops.ir.dimensions import Dim, typical
from ops.ir.nests import Nest
from ops.ir.stages import Stage
from ops.ir.storage import Alias, Box


@dataclass(frozen=True)
class TileGroup:
    """Stages that are computed tile by tile. Only the last outlives the group, and the tiles are its parts.

    With `repeats`, one tile stands for that many. Its box follows from the task's number, and may pass the stage's end.
    """

    stages: tuple[Stage, ...]
    tiles: tuple[Box, ...] = ()
    repeats: Dim | None = None

    @property
    def usual_count(self) -> int:
        return len(self.tiles) if self.repeats is None else typical(self.repeats)


@dataclass
class LoopFunction:
    """The nests of `points` elements of one stored stage, or those of several stages that share a loop over rows.

    An extern kernel has no nests.
    """

    stages: list[Stage]
    nests: list[Nest]
    points: Dim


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
    # Those that check a requirement, and those that symbolic sizes come from, with their buffers. No stage reads them.
    effects: dict[Stage, Tensor] = field(default_factory=dict)
    # The stages that are stored, in running order, each with the reduction that it finishes, if any.
    roots: dict[Stage, Stage | None] = field(default_factory=dict)
    aliases: dict[Stage, Alias] = field(default_factory=dict)
    # The roots that read each root.
    readers: dict[Stage, set[Stage]] = field(default_factory=dict)
    row_groups: list[list[Stage]] = field(default_factory=list)
    tile_groups: list[TileGroup] = field(default_factory=list)
    # They run one after another, and the tasks of each may run side by side.
    regions: list[list[Task]] = field(default_factory=list)
    # By a region's position: how many tasks its only one stands for.
    repeats: dict[int, Dim] = field(default_factory=dict)

    def functions(self) -> Iterator[LoopFunction]:
        return (function for region in self.regions for task in region for function in task)
