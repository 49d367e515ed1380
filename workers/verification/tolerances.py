"""How far a model's outputs may be from the oracle's. It depends on what each output has passed through."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace

import numpy as np
from ml_dtypes import finfo

from workers.graph.model import Model
from workers.verification.comparison import Expected, compare, has_floats
from workers.verification.dataflow import MOVERS, QUANTISERS, constants, traits_behind
from workers.verification.scales import magnitudes, robust_scales, slice_maxima

# Relative to the value, and to the output's scale.
NETWORK_TOLERANCES = {
    "bfloat16": (2**-7, 2**-8),
    "float16": (4e-3, 2e-3),
    "float32": (1e-3, 1e-4),
    "float64": (1e-6, 1e-7),
}
SINGLE_NODE_TOLERANCES = NETWORK_TOLERANCES | {"float32": (1e-5, 1e-5)}
# No slice's scale counts as less than this share of the output's.
LEAST_SLICE_SCALE = 2.0**-8
# What is left of `1 + erf(x)` or ONNX Runtime's Sigmoid in their tails: a few steps of 2**-24.
TAIL_ERROR = 2.0**-21
# The most that measured noise may add, as a share of the largest value that it moves.
NOISE_CAPS = {"quantised": 2.0**-3, "bfloat16": 2.0**-7, "float16": 2.0**-7, "float32": 2.0**-8, "float64": 2.0**-16}
# Two of LiteRT's own kernels can be 31 steps apart.
MAX_NOISE_STEPS = 32
MAX_TIED_SHARE, FEW = 0.5, 8


class Tolerances:
    def __init__(self, model: Model, is_network: bool) -> None:
        self.outputs, self.is_network = model.outputs, is_network
        self.behind, self.steps, self._allows_noise = traits_behind(model), _steps(model), True

    def without_noise(self) -> "Tolerances":
        twin = copy(self)
        twin._allows_noise = False
        return twin

    def around(self, results: Sequence[np.ndarray]) -> dict[str, Expected]:
        return {name: self.expected(name, values) for name, values in zip(self.outputs, results, strict=True)}

    def expected(self, name: str, values: np.ndarray) -> Expected:
        # A tie may round either way.
        step = self.steps.get(name, 0)
        if not has_floats(values):
            return Expected(values, 0, step)
        dtype, sizes = self._narrowest_float(name, values), magnitudes(values)
        rtol, of_scale = (NETWORK_TOLERANCES if self.is_network else SINGLE_NODE_TOLERANCES)[dtype]
        scale = robust_scales(sizes)
        if self.is_network:
            scale = slice_maxima(sizes).clip(LEAST_SLICE_SCALE * scale, scale)
        unit = 1 if self.has(name, "sigmoid") else min(float(sizes.max(initial=0)), 1) * (dtype != "float64")
        return Expected(values, rtol, of_scale * scale + (TAIL_ERROR * unit + float(finfo(values.dtype).tiny) + step))

    def for_results(self, name: str, expected: Expected, got: np.ndarray) -> Expected:
        """Without the step that a tie may cost, if more values need it than could be at ties."""
        step = self.steps.get(name, 0)
        if not step or got.shape != expected.values.shape:
            return expected
        exact = replace(expected, atol=np.maximum(expected.atol - step, 0))
        return exact if compare(got, exact).wrong > max(MAX_TIED_SHARE * got.size, FEW) else expected

    def has(self, name: str, trait: str) -> bool:
        return trait in self.behind.get(name, ())

    def is_quantised(self, name: str, values: np.ndarray) -> bool:
        """Whether it is an amount, and no index or flag, that quantisation has made noisy."""
        return self.has(name, "quantised") and (has_floats(values) or name in self.steps)

    def noise_cap(self, name: str, values: np.ndarray, moved: np.ndarray) -> float:
        if not self._allows_noise:
            return 0
        largest = float(magnitudes(values).max(where=moved, initial=0))
        if self.is_quantised(name, values):
            return max(NOISE_CAPS["quantised"] * largest, MAX_NOISE_STEPS * self.steps.get(name, 0))
        return NOISE_CAPS[self._narrowest_float(name, values)] * largest if has_floats(values) else 0

    def _narrowest_float(self, name: str, values: np.ndarray) -> str:
        return min(NETWORK_TOLERANCES.keys() & {values.dtype.name, *self.behind.get(name, ())})


def _steps(model: Model) -> dict[str, float]:
    """For the tensors that hold a quantiser's results, as integers or real values: the least step between those."""
    steps, known = dict[str, float](), constants(model)
    for node in model.nodes:
        if node.op_type in QUANTISERS:
            # Without the scale that a dynamic one gives second.
            steps |= dict.fromkeys(node.output[::2], 1)
        elif node.op_type == "DequantizeLinear" and node.input[0] in steps and node.input[1] in known:
            steps[node.output[0]] = steps[node.input[0]] * float(np.abs(known[node.input[1]]).min())
        elif node.op_type in MOVERS | {"Cast"} and node.input[0] in steps:
            steps |= dict.fromkeys(node.output if node.op_type == "Split" else node.output[:1], steps[node.input[0]])
    return steps
