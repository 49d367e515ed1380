"""Check an artifact against an ONNX oracle, on random inputs."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from opforge.errors import InputError, OpforgeError
from opforge.loader import ERRORS, PAST_LIMIT
from opforge.specs import Verify
from workers.graph.folding import RANDOM
from workers.graph.model import Model, every_node
from workers.verification.comparison import Expected
from workers.verification.dataflow import has_layers, is_network
from workers.verification.inputs import INTEGER_RANGES
from workers.verification.noise import Undecided, judge_with_noise
from workers.verification.oracles import find_oracle
from workers.verification.perturbation import perturbed_runs
from workers.verification.search import hides_layers, search, unmoved_outputs
from workers.verification.seeded import is_seeded
from workers.verification.segments import Segments, discontinuities, inner_tensors, saturations
from workers.verification.sizes import Sized
from workers.verification.tolerances import Tolerances
from workers.verification.undefined import undefined_values
from workers.verification.verdict import Case, Mismatch, NotRun, Run, as_asked, judge, results_of

# Makes and starts another artifact of the same kind.
Rebuild = Callable[[Model], AbstractContextManager[Run]]

# Drawn in turn, until enough of them have told a right build from a wrong one.
KINDS = ("signed", "positive", "unit", "pixel")
KINDS_FOR_LAYERS = ("signed", "positive", "signed pattern", "pixel pattern", "unit pattern", "wide", "pixel", "unit")
# A model's size is the product of its weights and inputs. MobileNet on one 224x224 picture is still small.
TINY, SMALL = 2**35, 2**40
# Fewer inputs count as this many, since token numbers stand for far more.
LEAST_INPUTS = 2**15
SEARCH_TRIES, SMALL_SEARCH_TRIES = 48, 400
# Of all the tries together, since a detector has few weights and large pictures.
MAX_SEARCHED_INPUTS = 2**27
# In steps. The oracle computes a quantised network in floats, as we do, so only values at a tie can differ.
DITHER = 2.0**-8

log = logging.getLogger(__name__)


class Unmoved(NotRun):
    """Every input gave the same outputs, the sample's too."""


class RandomCheck:
    """`real` are inputs that the user has sent, if any."""

    def __init__(
        self,
        model: Model,
        real: Sequence[np.ndarray],
        rebuild: Rebuild,
        options: Verify,
        scratch: Path,
        sizes: Sequence[Sized] = (),
    ) -> None:
        self.model, self.real, self.rebuild, self.options, self.scratch = model, real, rebuild, options, scratch
        self.oracle = find_oracle(model, scratch / "oracle", real or (sizes[0].shapes if sizes else ()))
        self.sizes = sizes
        # The artifact, if inputs may make it pass `max_dynamic_size`. An oracle would go on, and might fill the memory.
        self.screen: Run | None = None
        self.tolerances, self.uses_noise = Tolerances(model, is_network(model)), True
        weights, inputs = (sum(each.size for each in side) for side in (model.weights.values(), self.oracle.inputs))
        self.size = weights * max(inputs, LEAST_INPUTS)
        most_tries = min(SMALL_SEARCH_TRIES, MAX_SEARCHED_INPUTS // max(inputs, 1))
        self.tries = max(SEARCH_TRIES, most_tries if self.size <= SMALL and has_layers(model) else 0)

    def verify(self, run: Run, given: Mapping[str, Sequence[np.ndarray]]) -> dict[str, float]:
        """The share of the tolerance that each case needed. The `given` inputs are cases too."""
        try:
            with ExitStack() as stack:
                return self._verify(run, given, stack)
        except Mismatch as mismatch:
            raise self._with_first_node(mismatch) from None

    def _verify(self, run: Run, given: Mapping[str, Sequence[np.ndarray]], stack: ExitStack) -> dict[str, float]:
        drawn = self._drawn()
        enough = 2 if not has_layers(self.model) else 6 if self.size <= TINY else 5 if self.size <= SMALL else 3
        cases = list(islice(drawn, enough))
        cases += [case for name, inputs in given.items() for case in self._case(name, inputs)]
        cuts = discontinuities(self.model)
        if hides_layers(self.tolerances, cases):
            cuts |= saturations(self.model)
        if self.real and (cuts or unmoved_outputs(self.tolerances, cases)):
            is_new = all(case.inputs is not self.real for case in cases)
            cases += self._case("the sample's", self.real) if is_new else []
        probe = self._probe(cuts, run, stack)
        # An artifact that repeats its probe is allowed no noise, so smaller changes tell it from a fixed answer.
        self.uses_noise = has_searched_past_noise = not probe
        cases += self._searched(cases)
        used, decided, doubt = dict[str, float](), list[Case](), ""
        for case in cases:
            try:
                used |= self._check(run, probe, case)
                decided.append(case)
            except Undecided as undecided:
                noisy = f"it changes as much with the last bits of the inputs ({undecided.problem})"
                doubt = noisy if undecided.wrong else undecided.problem
                log.info("%s inputs decide nothing: %s", case.sample, doubt)
                # The loop goes on to this one.
                cases += islice(drawn, 1)
            if self.uses_noise and not has_searched_past_noise:
                cases += self._searched(cases)
                has_searched_past_noise = True
        for case in self._of_other_sizes():
            try:
                used |= self._check(run, probe, case)
            except Undecided as undecided:
                log.info("%s inputs decide nothing: %s", case.sample, undecided.problem)
        if not decided:
            raise NotRun(f"{self.oracle.name} is no oracle for this model: {doubt}; send a sample.npz")
        self._require_an_answer_to_change(decided)
        return used

    def _drawn(self) -> Iterator[Case]:
        random = np.random.default_rng(0)
        for kind in KINDS_FOR_LAYERS if has_layers(self.model) else KINDS:
            if kind == "positive":
                yield Case(kind, self.oracle.name, self.oracle.inputs, self.tolerances.around(self.oracle.outputs))
            else:
                yield from self._case(kind, self.oracle.recipe.draw(kind, random))

    def _of_other_sizes(self) -> Iterator[Case]:
        """One at a time, since they may be large."""
        random, own = np.random.default_rng(4), self.oracle.recipe
        kinds = ("signed", "unit", "positive")
        for sized in self.sizes:
            recipes = (
                replace(own, shapes=sized.shapes, integers=ints)
                for ints in dict.fromkeys([own.integers, *INTEGER_RANGES])
            )
            found = (
                case
                for recipe in recipes
                for kind in kinds
                for case in self._case(sized.label, recipe.draw(kind, random))
            )
            if (case := next(found, None)) is None:
                log.info("the oracle runs no inputs of the sizes %s", sized.label)
            else:
                yield case

    def _is_past_limit(self, inputs: Sequence[np.ndarray]) -> bool:
        try:
            return self.screen is not None and not self.screen(inputs)
        except RuntimeError as error:
            return ERRORS[PAST_LIMIT] in str(error)

    def _case(self, name: str, inputs: Sequence[np.ndarray]) -> list[Case]:
        """None, if the oracle fails on these inputs."""
        if self._is_past_limit(inputs):
            return []
        try:
            return [Case(name, self.oracle.name, inputs, self.tolerances.around(self.oracle.run(inputs)))]
        except RuntimeError:
            return []

    def _searched(self, cases: list[Case]) -> list[Case]:
        """One more, if these leave outputs unmoved."""
        tolerances = self.tolerances if self.uses_noise else self.tolerances.without_noise()
        if not unmoved_outputs(tolerances, cases):
            return []
        found = search(self.model, self.oracle, tolerances, cases, self.tries, self.scratch / "search")
        return self._case("searched", found) if found else []

    def _probe(self, cuts: Mapping[str, str], run: Run | None, stack: ExitStack) -> tuple[Segments, Run] | None:
        if not cuts:
            return None
        segments = Segments(self.model, cuts, self.oracle.name, self.scratch)
        if run and segments.probe.outputs == self.model.outputs:
            return segments, run
        log.info("building again, to check %d inner tensors", len(segments.probe.outputs) - len(self.model.outputs))
        try:
            return segments, stack.enter_context(self.rebuild(segments.probe))
        except InputError as error:
            log.info("the inner tensors cannot be checked: %s", error.message)
            return None

    def _check(self, run: Run, probe: tuple[Segments, Run] | None, case: Case) -> dict[str, float]:
        try:
            results, used = results_of(run, case), dict[str, float]()
        except Mismatch as failure:
            if ERRORS[PAST_LIMIT] in failure.problem:
                raise Undecided(case, "a size or a loop does not stay within max_dynamic_size", {}) from None
            raise

        def by_default() -> float:
            if probe:
                segments, run_probe = probe
                inner = results_of(run_probe, case, segments.probe.outputs)
                used[f"{case.sample}, by segments"] = share = segments.judge(case, inner)
                # The probe is right, so an artifact that repeats it is, whichever way their ties fell.
                with suppress(Mismatch):
                    repeated = self.tolerances.around([inner[name] for name in self.model.outputs])
                    return max(share, judge(results, replace(case, outputs=repeated)))
                log.info("on %s inputs, the two builds round differently", case.sample)
                self.uses_noise = True
            return self._judge(results, case)

        try:
            return {case.sample: as_asked(results, case, self.options, by_default)} | used
        except Mismatch as mismatch:
            if not mismatch.wrong:
                raise
            if any(node.op_type in RANDOM and not is_seeded(node) for node in every_node(self.model.nodes)):
                raise NotRun("the model draws random numbers that its oracle cannot repeat") from None
            if isinstance(mismatch, Undecided):
                raise
            if not (undefined := undefined_values(self.model, case, self.scratch / "defined")):
                raise
            # What the model does define must still be right, unless even a size depends on the rest.
            if all(results[name].shape == mask.shape for name, mask in undefined.items()):
                rest = {name: _excused(case.outputs[name], mask) for name, mask in undefined.items()}
                self._judge(results, replace(case, outputs={**case.outputs, **rest}))
            raise Undecided(case, "a NaN, or a cast out of range, leaves its result undefined", {}) from None

    def _judge(self, results: Mapping[str, np.ndarray], case: Case) -> float:
        trials = perturbed_runs(self.model, case.oracle, case.inputs, DITHER, self.scratch / "perturbed")
        return judge_with_noise(results, case, self.tolerances, case.values, trials)

    def _require_an_answer_to_change(self, cases: Sequence[Case]) -> None:
        first, varying = cases[0].outputs, [name for name in self.model.outputs if name in self.tolerances.behind]
        for case in cases[1:]:
            try:
                judge({name: case.outputs[name].values for name in first}, cases[0])
            except Mismatch:
                return
        if varying and has_layers(self.model):
            problem = "no input was found that changes its outputs, so a fixed answer would pass"
            raise Unmoved(f"{problem}; send a sample.npz with something to find")

    def _with_first_node(self, mismatch: Mismatch) -> Mismatch:
        with suppress(OpforgeError, RuntimeError, NotRun):
            if origin := self._first_differing(mismatch.case):
                mismatch.message += '. The first node that differs is "{}" ({})'.format(*origin)
                mismatch.details["node"] = dict(zip(("name", "type"), origin, strict=True))
        return mismatch

    def _first_differing(self, case: Case) -> tuple[str, str] | None:
        """Build again, with each node a segment of its own."""
        case = replace(case, inputs=case.inputs[: len(self.model.inputs)])
        segments = Segments(self.model, inner_tensors(self.model), case.oracle, self.scratch / "nodes")
        with self.rebuild(segments.probe) as run:
            results = results_of(run, case, segments.probe.outputs)
            try:
                judge(results, segments.case(case, results))
            except Mismatch as mismatch:
                makers = (node for node in self.model.nodes if not mismatch.wrong.keys().isdisjoint(node.output))
                return next(map(self.model.origin, makers), None)
        return None


def _excused(expected: Expected, mask: np.ndarray) -> Expected:
    return replace(expected, atol=np.where(mask, np.inf, expected.atol))
