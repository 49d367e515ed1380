"""Plant faults in the builds of one model, and see which of them verification lets pass."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.mutation.faults import FAULTS
from opforge.errors import OpforgeError
from opforge.specs import Verify
from workers.graph.model import Model
from workers.verification.models import ModelCheck
from workers.verification.oracles import find_oracle
from workers.verification.scales import magnitudes
from workers.verification.verdict import Run, Start, verdict

# Makes an artifact of a model in a scratch folder.
Make = Callable[[Model, Path], Start]
# A fault counts if it changes an output by more than this share of its largest value.
HARM = 0.01


@dataclass(frozen=True)
class Trial:
    """`fault` is "none" for the right build. `status` is the verification's, or "failed"."""

    fault: str
    place: str
    status: str


def stand_in(inputs: Sequence[np.ndarray], model: Model, scratch: Path) -> Start:
    """The oracle runs the faulty graph in place of its library, which would take far longer to compile."""
    run = find_oracle(model, scratch, inputs).run
    return lambda: nullcontext(run)


def trials(
    model: Model, inputs: Sequence[np.ndarray], make: Make, draws: int, seed: int, only_shipped: bool = False
) -> Iterator[Trial]:
    """The right build, and each fault that harms the result for `inputs`, which verification does not get to see.

    A compiler's fault is in the builds that verification makes too, unless it is `only_shipped`.
    """
    with tempfile.TemporaryDirectory() as root:

        def build(plant: Callable[[Model], Model], graph: Model) -> Start:
            return make(plant(graph), Path(tempfile.mkdtemp(dir=root)))

        def status(start: Start, plant: Callable[[Model], Model]) -> str:
            with tempfile.TemporaryDirectory() as scratch:
                check = ModelCheck(model, model, True, None, lambda graph: build(plant, graph)(), Path(scratch))
                try:
                    return verdict(Verify(), partial(check.verify, start)).status
                except OpforgeError as error:
                    if error.code != "verification_failed":
                        raise
                    return "failed"

        right = build(replace, model)
        want = _outputs(right, inputs)
        yield Trial("none", "", status(right, replace))

        first_answers = list[list[np.ndarray]]()
        fixed = status(partial(_with_fixed_output, right, first_answers), replace)
        if first_answers and _is_harmed(first_answers[0], want):
            yield Trial("fixed_output", "", fixed)

        random = np.random.default_rng(seed)
        for draw in FAULTS:
            for fault in {each.place: each for _ in range(draws) if (each := draw(model, random))}.values():
                try:
                    got = _outputs(faulty := build(fault.plant, model), inputs)
                except Exception:  # A fault that stops the build or the run gives no wrong answer.
                    continue
                if _is_harmed(got, want):
                    yield Trial(draw.__name__, fault.place, status(faulty, replace if only_shipped else fault.plant))


def _outputs(start: Start, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    with start() as run:
        return [each.copy() for each in run(inputs)]


@contextmanager
def _with_fixed_output(start: Start, answers: list[list[np.ndarray]]) -> Iterator[Run]:
    """It is right for the first input that it gets, and repeats that answer."""
    with start() as run:

        def repeat(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
            if not answers:
                answers.append(run(inputs))
            return answers[0]

        yield repeat


@np.errstate(all="ignore")
def _is_harmed(got: Sequence[np.ndarray], want: Sequence[np.ndarray]) -> bool:
    return any(
        ours.shape != theirs.shape
        or not np.allclose(ours, theirs.astype("float64"), 0, HARM * magnitudes(theirs).max(initial=0), equal_nan=True)
        for ours, theirs in zip(got, want, strict=True)
    )
