"""Choose kernels and schedules by timing them. Each round builds the whole graph, with a candidate for every layer."""

import hashlib
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from opforge.graph import Call, Program
from opforge.manifest import KernelChoice, Tuning, Winner
from opforge.plugin import Kernel, Registry, Target
from ops.ir.dimensions import typical
from workers.compiler.compilation import Compilation
from workers.compiler.profiling import Profiler

# A candidate must beat the rules' choice by more than the noise.
MIN_GAIN = 0.03
# Passes over all candidates, of which each keeps its best time.
MAX_SWEEPS = 2

log = logging.getLogger(__name__)


@dataclass
class _Layer:
    """Calls of one op on the same shapes, and the least time seen for each candidate, the rules' choice first."""

    calls: list[Call]
    candidates: dict[tuple[str, str], Kernel]
    times: dict[tuple[str, str], float] = field(default_factory=dict)

    def leader(self) -> tuple[str, str]:
        default = next(iter(self.candidates))
        fastest = min(self.times, key=self.times.__getitem__, default=default)
        return fastest if self.times and self.times[fastest] < self.times[default] * (1 - MIN_GAIN) else default


def layer_key(call: Call, target: Target, kernels: list[Kernel]) -> str:
    """With the kernels that accept the call, since one may decline it for the values of its weights."""
    inputs = [
        each and (each.shape, list(map(typical, each.shape)), each.dtype, each.value is None) for each in call.inputs
    ]
    return hashlib.sha256(
        repr(
            (call.definition.name, inputs, sorted(call.attrs.items()), target.name, [k.name for k in kernels])
        ).encode()
    ).hexdigest()


def tune_kernels(c: Compilation, build: Callable[[Mapping[Call, Kernel]], Program]) -> None:
    tuner = Tuner(c.registry, Profiler(c.name, c.target, c.scratch, c.zig_cache, c.ranges), build, c.winners)
    c.kernels, c.tuning = tuner.tune(c.choices, c.options.tune)


@dataclass(frozen=True)
class Tuner:
    """`winners` holds those known for this CPU, by `layer_key`, and gets the new ones."""

    registry: Registry
    profiler: Profiler
    build: Callable[[Mapping[Call, Kernel]], Program]
    winners: dict[str, Winner]

    def tune(self, choices: Mapping[Call, KernelChoice], seconds: float) -> tuple[dict[Call, Kernel], Tuning]:
        """The kernels to build with. The choices are changed to name them."""
        layers = self._layers(choices)
        kernels = {call: self.registry.kernels[choice.kernel] for call, choice in choices.items()}
        known = {key for key, layer in layers.items() if self._reuse(key, layer)}
        open_layers = [layer for key, layer in layers.items() if key not in known]
        started, rounds = time.monotonic(), 0
        most = MAX_SWEEPS * max((len(layer.candidates) for layer in open_layers), default=0)
        while rounds < most and time.monotonic() - started < seconds:
            tried = [(layer, list(layer.candidates)[rounds % len(layer.candidates)]) for layer in layers.values()]
            trial = kernels | {call: layer.candidates[name] for layer, name in tried for call in layer.calls}
            spent: defaultdict[str, float] = defaultdict(float)
            for entry in self.profiler.profile(self.build(trial)).kernels:
                for node in entry.nodes:
                    spent[node] += entry.microseconds
            for layer, name in tried:
                total = sum(spent[call.name] for call in layer.calls)
                layer.times[name] = min(total, layer.times.get(name, total))
            rounds += 1
            log.info("tuning round %d of at most %d", rounds, most)

        for key, layer in layers.items():
            kernel, variant = leader = layer.leader()
            if key not in known:
                shapes = ",".join("x".join(map(str, each.shape)) for each in layer.calls[0].inputs if each)
                final = len(layer.times) == len(layer.candidates)
                self.winners[key] = Winner(
                    op=layer.calls[0].definition.name, shapes=shapes, kernel=kernel, variant=variant, final=final
                )
            for call in layer.calls:
                kernels[call] = layer.candidates[leader]
                choices[call].switch_to(kernel, variant)
        elapsed = round(time.monotonic() - started, 1)
        return kernels, Tuning(seconds=elapsed, rounds=rounds, measured=len(open_layers), reused=len(known))

    def _layers(self, choices: Mapping[Call, KernelChoice]) -> dict[str, _Layer]:
        layers: dict[str, _Layer] = {}
        for call, choice in choices.items():
            names = [choice.kernel, *(each.kernel for each in choice.others if each.score is not None)]
            # Kernels without a schedule are the fallbacks of those that have one.
            kernels = [kernel for name in names if (kernel := self.registry.kernels[name]).schedule]
            candidates = {(kernel.name, ""): kernel for kernel in kernels}
            for kernel in kernels:
                candidates |= {(kernel.name, n): replace(kernel, schedule=s) for n, s in kernel.variants.items()}
            if len(candidates) > 1 and kernels[0].name == choice.kernel:
                layers.setdefault(layer_key(call, self.profiler.target, kernels), _Layer([], candidates)).calls.append(
                    call
                )
        return layers

    def _reuse(self, key: str, layer: _Layer) -> bool:
        """A final winner becomes the only candidate. Any other is timed again, next after the rules' choice."""
        winner = self.winners.get(key)
        if winner is None or (name := (winner.kernel, winner.variant)) not in layer.candidates:
            return False
        order = [name] if winner.final else [next(iter(layer.candidates)), name, *layer.candidates]
        layer.candidates = {each: layer.candidates[each] for each in order}
        return winner.final
