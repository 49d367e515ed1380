"""A graph of op calls, and the program that a device makes of it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from opforge.dtypes import DType
from opforge.specs import MAX_DIMS

if TYPE_CHECKING:
    from opforge.plugin import Definition

# An int. Only the CPU also meets symbolic sizes, which have an int's arithmetic.
Size = Any


@dataclass(frozen=True, eq=False, init=False)
class Tensor:
    """A dense, row-major tensor. One with a `value` is a constant.

    An output whose size the data decides has a `real_shape`, which holds its sizes after a run.
    """

    name: str
    shape: tuple[Size, ...]
    dtype: DType
    value: np.ndarray | None = field(default=None, repr=False)
    real_shape: Tensor | None = None

    def __init__(
        self,
        name: str,
        shape: tuple[Size, ...],
        dtype: str,
        value: np.ndarray | None = None,
        real_shape: Tensor | None = None,
    ) -> None:
        vars(self).update(name=name, shape=shape, dtype=DType(dtype), value=value, real_shape=real_shape)

    @classmethod
    def constant(cls, name: str, value: np.ndarray) -> Tensor:
        return cls(name, value.shape, value.dtype.name, value)

    @property
    def size(self) -> Size:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> Size:
        return self.dtype.nbytes(self.size)


# An input that the context gives: its seed, and the number of runs since that was set, each with its low word first.
SEED = Tensor("seed", (4,), "uint32")
# Another, with the dimensions that the caller has set.
DIMS = Tensor("dims", (MAX_DIMS,), "int64")
# The number of the task that a thread is running, in a region that repeats one.
TASK = Tensor("task", (1,), "int64")


@dataclass(frozen=True, eq=False)
class Call:
    """One use of an op. An optional input that was left out is None."""

    name: str
    definition: Definition
    inputs: tuple[Tensor | None, ...]
    attrs: Mapping[str, Any]
    outputs: tuple[Tensor, ...]


@dataclass(frozen=True)
class Graph:
    """Calls in an order that they can run in."""

    inputs: tuple[Tensor, ...]
    calls: tuple[Call, ...]
    outputs: tuple[Tensor, ...]

    @property
    def results(self) -> tuple[Tensor, ...]:
        """The outputs, and then the real shapes of those that have one."""
        return (*self.outputs, *(tensor.real_shape for tensor in self.outputs if tensor.real_shape))


@dataclass(frozen=True)
class Step:
    """A call of `int symbol(void *const *buffers, void *scratch, int64_t task, int64_t tasks)` for each task.

    It fails the run by writing a code to the int at the start of the thread's scratch space.
    """

    symbol: str
    buffers: tuple[Tensor, ...]
    max_tasks: Size
    nodes: tuple[str, ...] = ()
    # Bytes to add to each buffer's address, so that one function serves steps that read other parts of a tensor.
    shifts: tuple[int, ...] = ()
    # For profiles: the kernel that leads the step, and the arithmetic of its nodes as they are defined.
    kernel: str = ""
    flops: int = 0
    # The positions of the buffers that it prefetches. `create` maps the pages of those that are constants.
    prefetched: tuple[int, ...] = ()
    # The most tasks that it starts by itself, through the `Pool` in its scratch space.
    launched_tasks: int = 0


@dataclass(frozen=True)
class ParallelRegion:
    """Tasks, each a run of steps, that may run side by side. A buffer that only one task uses is its thread's own.

    With `repeats`, there is one task, which stands for that many.
    """

    tasks: tuple[tuple[Step, ...], ...]
    repeats: Size | None = None

    @property
    def is_parallel(self) -> bool:
        return len(self.tasks) > 1 or self.repeats is not None


@dataclass(frozen=True)
class Instruction:
    """What the runtime does itself, for a branch or a loop.

    `jump` skips `operand` of the program's steps, and `jump_unless` does if its flag is false. `fail_from` ends the run
    once its counter has reached `operand`. `copy` moves `operand` bytes from its first buffer to its second, and
    `copy_row` to the row there that its third names. The tensors that a symbolic `operand` comes from follow those.
    """

    action: Literal["jump", "jump_unless", "fail_from", "copy", "copy_row"]
    buffers: tuple[Tensor, ...]
    operand: Size


Work = Step | ParallelRegion | Instruction


@dataclass(frozen=True)
class Driver:
    """C source that holds a device open for the life of a context.

    It defines `void *NAME_open(void *const *constants)`, which gives its state, or NULL without a device, then
    `void NAME_close(void *state)`, and the functions of its steps. A step that lists `state` is given that pointer.
    """

    name: str
    source: str
    state: Tensor
    constants: tuple[Tensor, ...] = ()
    # Text for users to read, by the ending of its file in the bundle: the kernels' source, say.
    listings: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Program:
    """Object code, and the steps that run it. A buffer that is no input, output or constant lives in the arena."""

    objects: tuple[bytes, ...]
    steps: tuple[Work, ...]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    scratch_bytes: int
    drivers: tuple[Driver, ...] = ()

    @property
    def ports(self) -> tuple[Tensor, ...]:
        """The inputs that the caller gives."""
        return tuple(each for each in self.inputs if each not in (SEED, DIMS))

    @property
    def regions(self) -> list[ParallelRegion]:
        """One for each of `steps`. An instruction's has no task."""
        return [
            each if isinstance(each, ParallelRegion) else ParallelRegion(((each,),) if isinstance(each, Step) else ())
            for each in self.steps
        ]

    @property
    def instructions(self) -> dict[int, Instruction]:
        """By their places among `steps`."""
        return {number: each for number, each in enumerate(self.steps) if isinstance(each, Instruction)}

    def tasks_at(self, number: int) -> Sequence[Sequence[Step | Instruction]]:
        """What uses buffers in one of `steps`."""
        work = self.steps[number]
        return work.tasks if isinstance(work, ParallelRegion) else [[work]]

    @property
    def all_steps(self) -> list[Step]:
        return [step for region in self.regions for task in region.tasks for step in task]
