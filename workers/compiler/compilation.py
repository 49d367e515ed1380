"""One run of the compiler."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from opforge.graph import Call, Graph, Program
from opforge.manifest import KernelChoice, Manifest, Tuning, Winner
from opforge.plugin import Kernel, Registry, Target
from opforge.specs import BuildOptions, Limits
from ops.dsl.traced import TracedFunction
from ops.ir.module import Module
from ops.ir.storage import Arena
from ops.passes.placement.parts import Part
from ops.passes.placement.programs import Partition
from workers.compiler.sizing import Ranges
from workers.compiler.state import KeptTensor
from workers.graph.model import Model

Source = Model | TracedFunction | Graph
NO_GRAPH = Graph((), (), ())


@dataclass
class Variant:
    """A library's code for one CPU. Most have only one."""

    target: Target
    program: Program
    arena: Arena | None = None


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
    # Of a library for a mixed fleet, the one variant to build.
    only_variant: str | None = None
    # A poorer variant, for which some of the passes are run again.
    variant: Target | None = None

    # The passes fill these in, from top to bottom.
    graph: Graph = NO_GRAPH
    # For a mixed fleet, the graph as it was before its products were given the target's operands.
    qdq_graph: Graph | None = None
    ranges: Ranges = field(default_factory=Ranges)
    state: Sequence[KeptTensor] = ()
    choices: Mapping[Call, KernelChoice] = field(default_factory=dict)
    kernels: Mapping[Call, Kernel] = field(default_factory=dict)
    tuning: Tuning | None = None
    partition: Partition | None = None
    variants: list[Variant] = field(default_factory=list)
    manifest: Manifest | None = None

    @property
    def name(self) -> str:
        return self.options.name or ""

    @property
    def library_target(self) -> Target:
        return self.registry.target(self.options.target)

    @property
    def target(self) -> Target:
        """The one that the passes decide for. Of several variants, that is at first the richest."""
        return self.variant or (*self.library_target.variants, self.library_target)[0]

    @property
    def folder(self) -> Path:
        return self.scratch / "bundle"

    @property
    def is_channels_last(self) -> bool:
        return isinstance(self.source, Model) and self.source.channels_last

    @property
    def parts(self) -> list[Part]:
        return list(self.partition.every_part()) if self.partition else []

    @property
    def modules(self) -> list[Module]:
        return [part.module for part in self.parts if part.module]

    def drop_ir(self) -> None:
        """It holds the packed weights."""
        self.graph, self.partition, self.variants = NO_GRAPH, None, []
        self.choices, self.kernels, self.qdq_graph = {}, {}, None
