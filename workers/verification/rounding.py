"""How far a quantised network's outputs move when its values near a tie round the other way.

No fixed number of steps fits: two of LiteRT's own kernels are 3 apart on one network and 30 on another.
"""

from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import numpy as np

from workers.converters.model import Model
from workers.verification.comparison import Expected
from workers.verification.oracles import find_oracle
from workers.verification.verdict import Case

TRIALS = 4
# Of a scale. It moves a value by half a step at 128 steps from zero.
SHAKE = 2.0**-8
# The trials' worst is itself a draw.
MARGIN = 2


def with_rounding_noise(case: Case, model: Model, folder: Path) -> Case | None:
    """The case with tolerances that cover the noise on its inputs, or None if the model is no quantised network."""
    if len(model.nodes) == 1 or not _shaken(model, 0).weights.keys() - model.weights.keys():
        return None
    models = (model, *(_shaken(model, seed) for seed in range(TRIALS)))
    results = [find_oracle(each, folder, case.inputs).run(case.inputs) for each in models]
    by_output = zip(case.outputs.items(), zip(*results, strict=True), strict=True)
    return replace(case, outputs={name: _widened(expected, *arrays) for (name, expected), arrays in by_output})


def _shaken(model: Model, seed: int) -> Model:
    random, nodes, weights = np.random.default_rng(seed), list(model.nodes), dict(model.weights)
    for position, node in enumerate(nodes):
        # An int16 step is far below the shake.
        if node.op_type == "QuantizeLinear" and all(name in weights for name in node.input[1:] if name):
            scale, *zero_point = (weights[name] for name in node.input[1:] if name)
            if all(each.itemsize == 1 for each in zero_point):
                name = f"{node.output[0]}#shaken"
                weights[name] = np.asarray(scale * (1 + SHAKE * random.uniform(-1, 1)), scale.dtype)
                nodes[position] = deepcopy(node)
                nodes[position].input[1] = name
    return replace(model, nodes=nodes, weights=weights)


def _widened(expected: Expected, plain: np.ndarray, *shaken: np.ndarray) -> Expected:
    alike = [each for each in shaken if each.shape == plain.shape and each.size]
    if plain.dtype.kind != "f" and plain.dtype.name not in ("int8", "uint8"):
        changed = max((float(np.mean(each != plain)) for each in alike), default=0)
        return replace(expected, near_ties=max(expected.near_ties, MARGIN * changed))
    moves = (np.abs(each.astype("float64") - plain) for each in alike)
    noise = max((float(move.max(where=np.isfinite(move), initial=0)) for move in moves), default=0)
    return replace(expected, atol=np.maximum(expected.atol, MARGIN * noise))
