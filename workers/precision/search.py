"""Choose the method that loses least, and keep the most harmful layers in float until the goal holds."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from opforge.errors import InputError, invalid
from opforge.manifest import Accuracy
from opforge.specs import AccuracyGoal
from workers.graph.model import Model
from workers.precision.evaluation import Evaluation
from workers.precision.layers import Layer
from workers.precision.metrics import shortfalls
from workers.precision.schemes import Rewrite, Scheme

# Methods and layers are only ranked on so many samples. The goal is judged on all of them.
METHOD_SAMPLES, HARM_SAMPLES = 32, 8

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Choice:
    method: str
    layers: Sequence[Layer]
    model: Model
    accuracy: Accuracy


def choose(scheme: Scheme, evaluation: Evaluation, goal: AccuracyGoal | None) -> Choice:
    def tried(layers: Sequence[Layer]) -> Choice:
        method = _best_method(scheme, layers, evaluation)
        model = scheme.rewrites[method](layers)
        return Choice(method, layers, model, evaluation.of_graph(model).accuracy)

    choice = tried([layer for layer in scheme.layers if not layer.obstacle])
    if goal is None or not shortfalls(choice.accuracy, goal):
        return choice
    best = tried([])
    require_goal(best.accuracy, goal, "even with every layer in float")
    ranked = _by_harm(scheme.rewrites[choice.method], choice.layers, evaluation)
    # So many of the first are known to be too few to keep in float, and to be enough.
    too_few, enough = 0, len(ranked)
    while enough - too_few > 1:
        # Mostly a few are enough, so the count doubles before the gap is halved.
        count = min(max(2 * too_few, 1), (too_few + enough) // 2)
        choice = tried(ranked[count:])
        missed = shortfalls(choice.accuracy, goal)
        log.info("with %d of %d layers in float, %s", count, len(ranked), missed[0] if missed else "the goal holds")
        too_few, enough, best = (count, enough, best) if missed else (too_few, count, choice)
    return best


def _best_method(scheme: Scheme, layers: Sequence[Layer], evaluation: Evaluation) -> str:
    if len(scheme.rewrites) == 1 or not layers:
        return next(iter(scheme.rewrites))
    losses = {name: evaluation.of_graph(each(layers), METHOD_SAMPLES).loss for name, each in scheme.rewrites.items()}
    log.info("relative errors: %s", ", ".join(f"{loss**0.5:.3g} by {name}" for name, loss in losses.items()))
    return min(losses, key=losses.__getitem__)


def _by_harm(rewrite: Rewrite, layers: Sequence[Layer], evaluation: Evaluation) -> list[Layer]:
    """A layer's harm is what the outputs lose when it alone is lowered."""
    log.info("measuring the harm of each of %d layers", len(layers))
    return sorted(layers, key=lambda layer: -evaluation.of_graph(rewrite([layer]), HARM_SAMPLES).loss)


def require_goal(accuracy: Accuracy, goal: AccuracyGoal, when: str) -> None:
    if missed := shortfalls(accuracy, goal):
        raise _not_reached(accuracy, f"{when}, {' and '.join(missed[:3])}")


def _not_reached(accuracy: Accuracy, problem: str) -> InputError:
    advice = f'ask for less, or check that the outputs in "{accuracy.data}", if any, are this model\'s'
    details = accuracy.model_dump(exclude_none=True)
    return invalid("accuracy_not_reached", "options.accuracy", f"{problem}; {advice}", accuracy=details)
