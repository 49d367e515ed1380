"""Look for an input that changes an output on which all random inputs agree. Else a fixed answer would pass.

A classifier may be sure of noise, and a detector may find nothing in it. So this climbs: it redraws a patch of the best
input so far, and keeps it if the model's last probabilities have moved further.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from workers.graph.model import Model, every_node
from workers.verification.comparison import Expected, compare, has_floats
from workers.verification.dataflow import PROBABILITIES, has_layers
from workers.verification.oracles import ORACLES, Oracle
from workers.verification.scales import magnitudes
from workers.verification.segments import inner_tensors, last_nodes
from workers.verification.tolerances import Tolerances
from workers.verification.verdict import Case

# The first of the tries are drawn afresh.
FRESH_SHARE = 1 / 8
# Outputs show their layers if this share of their values moves by this many tolerances between inputs.
SHOWING_SHARE, SHOWING_TOLERANCES = 0.25, 10


def unmoved_outputs(tolerances: Tolerances, cases: Sequence[Case]) -> list[str]:
    """Those for which one answer could pass every case, though they depend on the inputs."""
    first = cases[0].outputs
    return [
        name
        for name in first
        if name in tolerances.behind
        and not any(_is_apart(tolerances, name, first[name], case.outputs[name].values) for case in cases[1:])
    ]


def hides_layers(tolerances: Tolerances, cases: Sequence[Case]) -> bool:
    """Whether most of some output's values are alike in all cases, as a saturated softmax's are."""
    for name, first in cases[0].outputs.items():
        wide = replace(first, rtol=first.rtol * SHOWING_TOLERANCES, atol=first.atol * SHOWING_TOLERANCES)
        moved = max(compare(case.outputs[name].values, wide).wrong for case in cases)
        if name in tolerances.behind and moved < SHOWING_SHARE * first.values.size:
            return True
    return False


def _is_apart(tolerances: Tolerances, name: str, first: Expected, values: np.ndarray) -> bool:
    if values.shape != first.values.shape:
        return True
    cap = tolerances.noise_cap(name, first.values, values != first.values)
    return bool(compare(values, replace(first, rtol=2 * first.rtol, atol=2 * (first.atol + cap))).wrong)


def search(
    model: Model, oracle: Oracle, tolerances: Tolerances, cases: Sequence[Case], tries: int, folder: Path
) -> list[np.ndarray] | None:
    """The inputs that move the most of the unmoved outputs, or else come closest."""
    unmoved, random = unmoved_outputs(tolerances, cases), np.random.default_rng(1)
    squashed = {node.output[0] for node in last_nodes(model, PROBABILITIES)}
    guides = [name for name in inner_tensors(model) if name in squashed] if squashed else []
    names = list(dict.fromkeys([*model.outputs, *guides]))
    run = (
        oracle.run
        if names == model.outputs
        else ORACLES[oracle.name](replace(model, outputs=names, tensors={}), folder)
    )
    start = dict(zip(names, run(cases[0].inputs), strict=True))

    def merit(results: Mapping[str, np.ndarray]) -> tuple[int, float]:
        apart = sum(_is_apart(tolerances, name, cases[0].outputs[name], results[name]) for name in unmoved)
        alike = [name for name in guides or unmoved if results[name].shape == start[name].shape]
        moves = (magnitudes(results[name].astype("float64") - start[name]).max(initial=0) for name in alike)
        return apart, float(sum(moves))

    kinds, best, best_merit, best_kind = _kinds(model), None, (0, 0.0), ""
    for number in range(tries):
        is_fresh = best is None or number < max(FRESH_SHARE * tries, len(kinds))
        kind = kinds[number % len(kinds)] if is_fresh else best_kind
        inputs = oracle.recipe.draw(kind, random)
        if best and not is_fresh:
            inputs = [_patched(old, new, random) for old, new in zip(best, inputs, strict=True)]
        with suppress(RuntimeError), np.errstate(all="ignore"):
            if (found := merit(dict(zip(names, run(inputs), strict=True)))) > best_merit:
                best, best_merit, best_kind = inputs, found, kind
        if best_merit[0] == len(unmoved):
            break
    return best


def _kinds(model: Model) -> tuple[str, ...]:
    if any(node.op_type in ("IsInf", "IsNaN") for node in every_node(model.nodes)) and len(model.nodes) == 1:
        return ("special",)
    return (
        ("pixel pattern", "signed pattern", "unit pattern")
        if has_layers(model)
        else ("whole", "signed", "unit", "wide")
    )


def _patched(old: np.ndarray, new: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Wider integers stay, since a mask or a list of offsets has to be drawn as a whole."""
    if not has_floats(old) and old.itemsize > 1:
        return old
    share, patched = 2.0 ** random.uniform(-4, -1), old.copy()
    sizes = [size if size <= 4 else max(1, round(size * share * 2.0 ** random.uniform(-1, 1))) for size in old.shape]
    starts = [random.integers(whole - size, endpoint=True) for whole, size in zip(old.shape, sizes, strict=True)]
    patch = tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))
    patched[patch] = new[patch]
    return patched
