"""One run of the compiler."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from opforge.graph import Call, Graph, Program
from opforge.manifest import KernelChoice, Manifest, Tuning, Winner
from opforge.plugin import Kernel, Registry, Target
from opforge.specs import BuildOptions, Limits
from ops.dsl.traced import TracedFunction
from ops.ir.storage import Arena
from ops.passes.placement.parts import Part
from ops.passes.placement.programs import Partition
from workers.graph.model import Model

Source = Model | TracedFunction | Graph
NO_GRAPH, NO_PROGRAM = Graph((), (), ()), Program((), (), (), (), 0)


@dataclass
class Compilation:
    source: Source
    options: BuildOptions
    registry: Registry
    limits: Limits
    scratch: Path
    zig_cache: Path
    # Those that tuning has found on this CPU. It adds to them.
    winners: dict[str, Winner] = field(default_factory=dict)
    # Whether to print, and to verify, what each pass leaves.
    dumps: bool = False
    verifies: bool = False

    # The passes fill these in, from top to bottom.
    graph: Graph = NO_GRAPH
    choices: Mapping[Call, KernelChoice] = field(default_factory=dict)
    kernels: Mapping[Call, Kernel] = field(default_factory=dict)
    tuning: Tuning | None = None
    partition: Partition | None = None
    program: Program = NO_PROGRAM
    arena: Arena | None = None
    manifest: Manifest | None = None

    @property
    def name(self) -> str:
        return self.options.name or ""

    @property
    def target(self) -> Target:
        return self.registry.target(self.options.target)

    @property
    def folder(self) -> Path:
        return self.scratch / "bundle"

    @property
    def is_channels_last(self) -> bool:
        return isinstance(self.source, Model) and self.source.channels_last

    @property
    def parts(self) -> list[Part]:
        return self.partition.parts if self.partition else []

    def drop_ir(self) -> None:
        """It holds the packed weights."""
        self.graph, self.program, self.partition, self.arena = NO_GRAPH, NO_PROGRAM, None, None
        self.choices, self.kernels = {}, {}
