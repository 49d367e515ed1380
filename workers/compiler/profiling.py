"""Time each step of a program on this machine, in a library of its own. A bundle has no timers."""

import ctypes
import logging
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from opforge.graph import Program, Step
from opforge.loader import Context, Library
from opforge.manifest import KernelTime, Profile
from opforge.plugin import Target
from ops.ir.sizes import bound_from_dims
from ops.passes.memory_planning import plan_arena
from ops.plugins import cpu_name
from workers.compiler.compilation import Variant
from workers.compiler.linker import link
from workers.compiler.sizing import Ranges
from workers.compiler.sources import write_sources
from workers.tvm_code.isolation import Ended, Reply, run_apart

MIN_RUNS, MAX_RUNS, SECONDS = 3, 200, 0.5
# Other work on the machine only ever adds time.
QUANTILE = 0.25

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Profiler:
    """For programs whose symbols start with `name`."""

    name: str
    target: Target
    scratch: Path
    zig_cache: Path
    ranges: Ranges

    def profile(self, program: Program) -> Profile:
        return self._summary(program, self._runs(program, *self._timed_context(program)))

    def profile_apart(self, program: Program) -> Profile | None:
        """In a child, for loops that a user wrote, which may write anywhere. None if they crash."""
        library, context = self._timed_context(program)

        def timed(integer: int) -> Reply:
            return None, self._runs(program, library, context, integer)

        for integer in (0, 1):  # An input may be a divisor.
            try:
                return self._summary(program, run_apart(partial(timed, integer))[1])
            except Ended as ended:
                log.info("the timed library %s", ended)
        return None

    def _summary(self, program: Program, runs: list[np.ndarray]) -> Profile:
        seconds = np.quantile(runs, QUANTILE, 0)
        # The tiles of one layer are one entry.
        layers: defaultdict[tuple[str, tuple[str, ...]], list[tuple[Step, float]]] = defaultdict(list)
        for step, spent in zip(program.all_steps, seconds.tolist(), strict=True):
            layers[step.kernel, step.nodes].append((step, spent))
        total, kernels = max(float(seconds.sum()), 1e-9), []
        for (kernel, nodes), steps in layers.items():
            spent, flops = sum(each for _, each in steps), sum(step.flops for step, _ in steps)
            kernels.append(
                KernelTime(
                    kernel=kernel,
                    nodes=list(nodes),
                    microseconds=round(spent * 1e6, 2),
                    share=round(spent / total, 4),
                    gflops=round(flops / max(spent, 1e-9) / 1e9, 2),
                )
            )
        return Profile(cpu=cpu_name(), threads=1, runs=len(runs), microseconds=round(total * 1e6, 2), kernels=kernels)

    def _runs(self, program: Program, library: Library, context: Context, integer: int = 0) -> list[np.ndarray]:
        """Each step's seconds in each run. Floats are drawn, and an integer of 0 is an index in any tensor."""
        random = np.random.default_rng(0)
        at = self.ranges.sizes_at(self.ranges.usual)
        shapes = {x: [at(bound_from_dims(size)) for size in x.shape] for x in (*program.ports, *program.outputs)}
        inputs = [np.array(random.random(shapes[x]) * x.dtype.is_float, x.dtype) for x in program.ports]
        for each in (each for each in inputs if each.dtype.kind in "iu"):
            each.fill(integer)
        outputs = [np.zeros(shapes[each], each.dtype) for each in program.outputs]
        context.set_dims(self.ranges.usual)
        run = context.bind(inputs, outputs)
        for each in inputs if run() else ():  # Then one may be a mask or a length.
            each += each == 0
        seconds = (ctypes.c_double * len(program.all_steps)).in_dll(library.symbols, f"{self.name}_step_seconds")
        runs, deadline = list[np.ndarray](), time.monotonic() + SECONDS
        while len(runs) <= MIN_RUNS or (len(runs) <= MAX_RUNS and time.monotonic() < deadline):
            ctypes.memset(seconds, 0, ctypes.sizeof(seconds))  # A step in a loop adds up its passes.
            run()
            runs.append(np.array(seconds))
        return runs[1:]

    def _timed_context(self, program: Program) -> tuple[Library, Context]:
        with tempfile.TemporaryDirectory(dir=self.scratch) as name:
            folder, variant = Path(name), Variant(self.target, program, plan_arena(program))
            # State is given as ports, so that every run is the same.
            ranges = replace(self.ranges, next_lengths=())
            write_sources([variant], ranges, self.name, self.target, folder, folder, "file", timed=True)
            link(self.name, self.target, folder, folder, self.zig_cache)
            library = Library(folder / f"lib{self.name}.so")
            return library, Context(library, self.name, 1)
