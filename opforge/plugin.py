"""The types that a plugin sees, and the registry that holds them.

A plugin is a `Registry` named by an entry point in the group `opforge.plugins`. The built-in ops are one too.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from opforge.accelerators import Accelerator as Accelerator
from opforge.accelerators import Access as Access
from opforge.accelerators import accelerator_target as accelerator_target
from opforge.accelerators import paired
from opforge.errors import invalid, nearest
from opforge.graph import Call, Program
from opforge.steps import PipelineStep, StepRegistry, Transform
from opforge.targets import Target as Target

FLOATS = ("float16", "float32", "float64", "bfloat16")
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
NUMBERS = FLOATS + INTEGERS
DTYPES = (*NUMBERS, "bool")
OUTPUT_KINDS = ("native", "onnx", "openvino")

Function = TypeVar("Function", bound=Callable[..., Any])
# What in an input can fail a run. An empty axis is one that the op indexes or searches, and a count is along `axis`.
Hazard = Literal["bad_index", "empty_axis", "excess_count", "negative_size", "zero_divisor"]


@dataclass(frozen=True, eq=False)
class Definition:
    """What an op means.

    `compute` takes TE tensors as positional inputs and typed attrs as keywords, and is the shape and dtype rule too:
    it raises `InputError` for what it does not accept. `reference` takes the same as NumPy arrays. ONNX ops have
    none, since ONNX Runtime is their oracle.

    A result may be `ulps` rounding steps from the reference; 0 asks for the very same value. Where terms can cancel,
    the steps are those of `magnitude`, which is called like the reference.

    An op is `elementwise` if its inputs broadcast, and each element of its one result follows from theirs at the same
    index. `fails_on` has the hazard of each input, by position, that if-conversion must keep from an untaken branch.
    The `sizing` inputs, by position, hold sizes or positions, which a run may decide.
    """

    name: str
    compute: Callable[..., Any]
    summary: str = ""
    aliases: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = FLOATS
    reference: Callable[..., Any] | None = None
    ulps: int = 0
    magnitude: Callable[..., Any] | None = None
    elementwise: bool = False
    fails_on: Mapping[int, Hazard] = field(default_factory=dict)
    sizing: tuple[int, ...] = ()


@dataclass(frozen=True)
class Declined:
    reason: str


@dataclass(frozen=True, eq=False)
class Kernel:
    """One way to run ops on a device. The best `score` wins, and the first name breaks a tie.

    `ops` names the definitions that it serves; none means all. `compute` stands in for the definition's own.
    `"kernels": "reference"` keeps the `plain` ones.

    `schedule` is the device's way to loop over the op's reductions. On the CPU it may be a function of an
    `s_tir.Schedule` of the compute and of the `Target`. TVM then lowers the loops as that function leaves them.
    """

    name: str
    device: str
    score: Callable[[Call, Target], int | Declined]
    ops: tuple[str, ...] = ()
    compute: Callable[..., Any] | None = None
    schedule: Any = None
    plain: bool = False
    # Other schedules by name, which `"tune"` times against `schedule`.
    variants: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Device:
    """Runs whole graphs. `build(graph, kernels, target, prefix)` gives a program whose symbols have the prefix."""

    name: str
    targets: tuple[Target, ...]
    build: Callable[[Any, Mapping[Call, Kernel], Target, str], Program]
    # For the built-in devices: in place of a graph, `build` gets the module that the compiler's passes made of it.
    takes_modules: bool = False


@dataclass(frozen=True, eq=False)
class Format:
    """A framework's files. `read(uploads, options)` gives their graph.

    It is told by a file's ending, by `weak_endings` where no other format's file is there, and by the `signature`, a
    pattern for the first bytes, of a lone file with neither. No mapping need honour the attributes in `ignores`.
    With `folds_batch_norms`, those behind a convolution go into its weights, as the framework's ONNX exporter has it.
    """

    name: str
    summary: str
    endings: tuple[str, ...]
    read: Callable[..., Any]
    weak_endings: tuple[str, ...] = ()
    signature: bytes | None = None
    ignores: frozenset[str] = frozenset()
    channels_last: bool = False
    folds_batch_norms: bool = False


@dataclass(frozen=True, eq=False)
class NodeMapping:
    """Turns one node type into ONNX nodes. An attribute that it neither takes nor `ignores` is refused."""

    format: str
    node_type: str
    function: Callable[..., Any]
    ignores: frozenset[str] = frozenset()
    takes_dead: bool = False


@dataclass
class Registry(StepRegistry):
    definitions: dict[str, Definition] = field(default_factory=dict)
    kernels: dict[str, Kernel] = field(default_factory=dict)
    devices: dict[str, Device | Accelerator] = field(default_factory=dict)
    targets: dict[str, Target] = field(default_factory=dict)
    formats: dict[str, Format] = field(default_factory=dict)
    mappings: dict[tuple[str, str], NodeMapping] = field(default_factory=dict)
    _op_names: dict[str, Definition] = field(default_factory=dict)

    def add(
        self, *entries: Definition | Kernel | Device | Accelerator | Format | NodeMapping | PipelineStep | Transform
    ) -> None:
        for entry in entries:
            if isinstance(entry, Definition):
                for name in (entry.name, *entry.aliases):
                    _claim(self._op_names, "op", name, entry)
                self.definitions[entry.name] = entry
            elif isinstance(entry, Kernel):
                _claim(self.kernels, "kernel", entry.name, entry)
            elif isinstance(entry, Format):
                _claim(self.formats, "format", entry.name, entry)
            elif isinstance(entry, NodeMapping):
                _claim(self.mappings, "mapping", (entry.format, entry.node_type), entry)
            elif isinstance(entry, PipelineStep):
                _claim(self.steps, "step", entry.name, entry)
            elif isinstance(entry, Transform):
                _claim(self.transforms, "transform", (entry.name, entry.step), entry)
            else:
                _claim(self.devices, "device", entry.name, entry)
                for target in entry.targets:
                    _claim(self.targets, "target", target.name, target)

    def include(self, other: "Registry") -> None:
        for table in (other.definitions, other.kernels, other.devices, other.formats, other.mappings):
            self.add(*table.values())
        self.add(*other.steps.values(), *other.transforms.values())

    def define(self, name: str, **fields: Any) -> Callable[[Function], Function]:
        """Register the decorated compute function as an op. Its docstring is the op's summary."""

        return self._adding(
            lambda compute: Definition(name, compute, " ".join((compute.__doc__ or "").split()), **fields)
        )

    def kernel(
        self, name: str, *, device: str, ops: Iterable[str] = (), **fields: Any
    ) -> Callable[[Function], Function]:
        """Register the decorated score function as a kernel."""

        return self._adding(lambda score: Kernel(name, device, score, tuple(ops), **fields))

    def maps(
        self, format: str, *node_types: str, ignores: Iterable[str] = (), takes_dead: bool = False
    ) -> Callable[[Function], Function]:
        """Register the decorated function as the mapping of these node types."""

        def register(function: Function) -> Function:
            self.add(*(NodeMapping(format, each, function, frozenset(ignores), takes_dead) for each in node_types))
            return function

        return register

    def target(self, name: str) -> Target:
        """By its canonical name, which for an accelerator is a pair such as `aarch64+opencl`."""
        cpu, _, last = name.rpartition("+")
        if (own := self.find_target(last)) is None:
            raise KeyError(name)
        return paired(self.targets[cpu], own) if cpu else own

    def find_target(self, name: str) -> Target | None:
        """One CPU's or one accelerator's."""
        unlisted = (each.unlisted_target(name) for each in self.devices.values() if isinstance(each, Accelerator))
        return self.targets.get(name) or next(filter(None, unlisted), None)

    def accelerator(self, target: Target) -> Accelerator | None:
        device = self.devices[target.device]
        return device if isinstance(device, Accelerator) else None

    def knows(self, name: str) -> bool:
        return name in self._op_names

    def is_elementwise(self, name: str) -> bool:
        return self.knows(name) and self._op_names[name].elementwise

    def definition(self, name: str) -> Definition:
        """The op that has this name or alias."""
        if name not in self._op_names:
            expanded = (f"onnx.{node_type}" for kind, node_type in self.mappings if kind == "onnx")
            guesses = nearest(name, {*self._op_names, *(each for each in expanded if each.count(".") == 1)})
            hint = f"did you mean {', '.join(guesses)}? " if guesses else ""
            problem = f'there is no op "{name[:100]}"; {hint}GET /ops lists them'
            raise invalid("unknown_op", "op", problem, nearest=guesses)
        return self._op_names[name]

    def kernels_for(self, definition: Definition, device: str) -> list[Kernel]:
        kernels = (kernel for _, kernel in sorted(self.kernels.items()) if kernel.device == device)
        return [kernel for kernel in kernels if not kernel.ops or definition.name in kernel.ops]


def _claim(table: dict[Any, Any], kind: str, name: object, entry: object) -> None:
    if name in table:
        raise ValueError(f'the {kind} "{name}" is registered twice')
    table[name] = entry
