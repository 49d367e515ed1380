"""Check an artifact that has state, over several runs and a reset. The oracle is given the state as inputs."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import count, islice
from pathlib import Path

import numpy as np

from opforge.loader import ERRORS, STATE_FULL
from opforge.specs import Verify
from ops.paging import release_memory
from workers.compiler.sizing import Ranges
from workers.graph.model import Model
from workers.verification.noise import Undecided
from workers.verification.random_inputs import RandomCheck, Rebuild
from workers.verification.segments import Segments, discontinuities, saturations
from workers.verification.sizes import MAX_FLOPS, Sized, named_shapes
from workers.verification.verdict import Case, Mismatch, NotRun, Reset, Run, judge

# A step's kind of input, and its sizes: how far they lie above the least, in steps of each dimension.
FIRST_SESSION = (("signed", 16), ("positive", 0), ("unit", 0), ("signed", 2), ("signed pattern", 6), ("wide", 0))
SECOND_SESSION = (("unit pattern", 2), ("signed", 0), ("signed", 0))
MAX_STEPS_TO_FILL = 24
# Of one step's outputs, of which a check holds several copies.
MAX_OUTPUT_BYTES = 2**22

log = logging.getLogger(__name__)


def initial_state(model: Model, shapes: Sequence[Sequence[int]]) -> list[np.ndarray]:
    """For given inputs of these shapes."""
    pairs = zip(named_shapes(model), shapes, strict=False)
    sizes = {
        name: size for named, shape in pairs for name, size in zip(named, shape, strict=False) if isinstance(name, str)
    }
    arrays = []
    for pair in model.state:
        port = model.inputs[pair.input]
        shape = [size if isinstance(size, int) else sizes.get(size or "", 0) for size in port.named_shape]
        arrays.append(np.array(np.broadcast_to(0 if pair.initial is None else pair.initial, shape), port.dtype))
    return arrays


def first_run_of(model: Model, inputs: Sequence[np.ndarray]) -> Model:
    """A model with no state, for inputs of these shapes."""
    state = initial_state(model, [each.shape for each in inputs[: len(model.given_inputs)]])
    weights = model.weights | {pair.input: array for pair, array in zip(model.state, state, strict=True)}
    used = {name for each in model.given_inputs.values() for name in each.named_shape}
    dims = [each for each in model.dims if each.name in used]
    return replace(model, inputs=model.given_inputs, outputs=model.given_outputs, weights=weights, dims=dims, state=())


def from_the_start(run: Run) -> Run:
    return lambda inputs: run(Reset()) or run(inputs)


class StateCheck(RandomCheck):
    """`flops` are those of a run at the typical sizes."""

    def __init__(
        self,
        model: Model,
        real: Sequence[np.ndarray],
        rebuild: Rebuild,
        options: Verify,
        scratch: Path,
        ranges: Ranges,
        flops: int,
    ) -> None:
        self.stateful, self.ranges, self.flops = model, ranges, flops
        first = ranges.first_run([each.min for each in ranges.dims])
        sizes = [Sized("", self._shapes(first))] if first else []
        real = [*real, *initial_state(model, [each.shape for each in real])] if real else ()
        super().__init__(
            replace(model, state=()),
            (),
            rebuild,
            options,
            scratch,
            [Sized("", [x.shape for x in real])] if real else sizes,
        )
        self.real, self.random, self._count = real, np.random.default_rng(0), len(model.given_inputs)
        kept = {size for pair in model.state for size in model.inputs[pair.input].named_shape}
        # The dimensions that no step may choose, such as a batch.
        self.held = [each.position for each in ranges.dims if each.name in kept]
        self._state, self._last = list[np.ndarray](), list[np.ndarray]()

    def _shapes(self, sizes: Sequence[int]) -> list[tuple[int, ...]]:
        by_name: Mapping[object, int] = {each.name: size for each, size in zip(self.ranges.dims, sizes, strict=True)}
        return [tuple(n if isinstance(n, int) else by_name[n] for n in shape) for shape in named_shapes(self.stateful)]

    def _verify(self, run: Run, given: Mapping[str, Sequence[np.ndarray]], stack: ExitStack) -> dict[str, float]:
        probe = self._stateless_probe(discontinuities(self.model) | saturations(self.model), stack)
        used, decided, has_gone_on = dict[str, float](), list[Case](), False
        for case in self._steps(run):
            try:
                goes_on = bool(self._state)
                used |= self._check(partial(self._with_state, run, probe, case), probe, case)
                has_gone_on |= goes_on
                release_memory()
                # Their outputs may be large, so they are kept only until two differ.
                decided += [case] * (len(decided) < 2 or not self._differ(decided))
            except Undecided as undecided:
                log.info("%s decides nothing: %s", case.sample, undecided.problem)
        if not has_gone_on:
            raise NotRun(f"no inputs were found on which {self.oracle.name} runs a second step of this model")
        if not self._differ(decided):
            self._require_an_answer_to_change(decided[:1])
        return used

    def _differ(self, cases: Sequence[Case]) -> bool:
        """In the outputs that the artifact gives."""
        first = replace(cases[0], outputs={name: cases[0].outputs[name] for name in self.stateful.given_outputs})
        try:
            judge({name: cases[-1].outputs[name].values for name in first.outputs}, first)
        except Mismatch:
            return True
        return False

    def _stateless_probe(self, cuts: Mapping[str, str], stack: ExitStack) -> tuple[Segments, Run] | None:
        """It runs once for each case, since the step's check and the next step's state both need its results."""
        found = self._probe(cuts, None, stack)
        if found is None:
            return None
        (segments, run), last = found, dict[int, tuple[object, list[np.ndarray]]]()

        def once(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
            if id(inputs) not in last:
                last.clear()
                last[id(inputs)] = inputs, run(inputs)
            return last[id(inputs)][1]

        return segments, once

    def _with_state(
        self, run: Run, probe: tuple[Segments, Run] | None, case: Case, inputs: Sequence[np.ndarray]
    ) -> list[np.ndarray]:
        """The state shows only in later steps. It is taken from the probe, if there is one, whose ties fall alike."""
        results = run(inputs[: self._count])
        self._state = [
            each.copy() for each in (probe[1](inputs) if probe else case.values)[len(results) : len(case.outputs)]
        ]
        return [*results, *self._state]

    def _steps(self, run: Run) -> Iterator[Case]:
        """Each is made once the one before has been checked."""
        numbers = count(1)
        for batch, session in enumerate((FIRST_SESSION, SECOND_SESSION, ())):
            # A new context needs no reset.
            self._state = run(Reset()) if batch else []
            sizes = [min(each.min + each.step * (batch % 2), each.max) for each in self.ranges.dims]
            for kind, more in session or self._filling(sizes):
                if case := self._step(
                    f"step {next(numbers)}" + ", after a reset" * (batch and not self._state), kind, sizes, more
                ):
                    if not self._overflows(case, run):
                        yield case
                        self._last = case.values
                    elif not session and not more:
                        break

    def _filling(self, sizes: Sequence[int]) -> Iterator[tuple[str, int]]:
        """The largest steps that the budget allows. If a few of them fill the state, smaller ones follow to its end."""
        free = [each for each in self.ranges.given if each.position not in self.held]
        more = max(((each.max - each.min) // each.step for each in free), default=0)
        budget = math.inf if self.options.required else 1
        usual, least = (
            (sum(map(math.prod, self._shapes(x)[:1])) for x in (self.ranges.usual, sizes)) if free else (1, 1)
        )
        share = max(
            self.flops * least / usual / MAX_FLOPS,
            sum(x.nbytes for x in self._last[: len(self.stateful.given_outputs)]) / MAX_OUTPUT_BYTES,
        )
        while more and (more + 1) * share > budget:
            more //= 2
        capacity = max((each.max for each in self.ranges.lengths), default=0)
        fills = 0 < capacity <= MAX_STEPS_TO_FILL / 2 * (more + 1) and capacity * share <= 2 * budget
        yield "signed", more
        for _ in islice(count(), MAX_STEPS_TO_FILL if fills else 1):
            before = self._state
            yield "signed", more if fills else 0
            more = more // 2 if self._state is before else more

    def _step(self, label: str, kind: str, least: Sequence[int], more: int) -> Case | None:
        if not self.ranges.dims:
            return self._case_of(label, kind, self.oracle.recipe.shapes)
        for sizes in self._sizes_for(least, more):
            named = ", ".join(f"{each.name} {size}" for each, size in zip(self.ranges.dims, sizes, strict=True))
            if case := self._case_of(f"{label} ({named})", kind, self._shapes(sizes)):
                return case
        return None

    def _sizes_for(self, least: Sequence[int], more: int) -> Iterator[list[int]]:
        """A mask spans the past too. After the first, so does one other dimension, in case that is a mask's."""
        ranges, pairs = self.ranges, zip(named_shapes(self.stateful)[self._count :], self._state, strict=False)
        known = {name: size for named, array in pairs for name, size in zip(named, array.shape, strict=True)}
        lengths = [known.get(each.name, 0) for each in ranges.lengths]
        free = [each for each in ranges.given if each.position not in self.held]
        wanted = [*least[: len(ranges.given)], *lengths]
        ports = zip(named_shapes(self.stateful), self.oracle.recipe.domains, strict=True)
        unmasked = {name for named, domain in ports if not domain.is_mask for name in named}
        for each in free:
            past = max(lengths, default=0) * (each.name not in unmasked)
            wanted[each.position] = min(each.min + more * each.step + past, each.max)
        for longer in (None, *(reversed(free) if any(lengths) else ())):
            sizes = [
                min(n + max(lengths), x.max) if x is longer else n for x, n in zip(ranges.dims, wanted, strict=True)
            ]
            if (found := ranges.nearest(sizes, self.held)) is None:
                continue
            at, masks = ranges.sizes_at(found), [each for each in free if each.name not in unmasked]
            spans = all(at(length) <= each.max for length in ranges.next_lengths for each in masks)
            if spans and all(map(at, ranges.oracle_limits)):
                yield found

    def _case_of(self, label: str, kind: str, shapes: Sequence[tuple[int, ...]]) -> Case | None:
        own, given = self.oracle.recipe, slice(self._count)
        recipe = replace(own, shapes=list(shapes), dtypes=own.dtypes[given], domains=own.domains[given])
        # Padding in a mask would have to stay from step to step.
        pairs = zip(recipe.draw(kind, self.random), recipe.domains, strict=True)
        drawn = [np.ones_like(x) if domain.is_mask else x for x, domain in pairs]
        if self.real and not self._state and [x.shape for x in drawn] == [x.shape for x in self.real[given]]:
            drawn, self.real = list(self.real[given]), ()
        state = self._state or initial_state(self.stateful, shapes[given])
        return next(iter(self._case(label, [*drawn, *state])), None)

    def _overflows(self, case: Case, run: Run) -> bool:
        """Then the artifact must say so. The steps that follow show that its state is whole."""
        capacities = {each.name: each.max for each in self.ranges.lengths}
        pairs = zip(
            named_shapes(self.stateful)[self._count :], case.values[len(self.stateful.given_outputs) :], strict=True
        )
        if all(
            size <= capacities.get(str(name), size)
            for named, x in pairs
            for name, size in zip(named, x.shape, strict=False)
        ):
            return False
        try:
            run(case.inputs[: self._count])
        except RuntimeError as error:
            if ERRORS[STATE_FULL] in str(error):
                return True
        raise Mismatch(case, "the library does not say that its state is full", {})
