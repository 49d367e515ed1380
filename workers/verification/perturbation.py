"""Run a model as another right implementation might: with other last bits, and with its ties broken at random."""

from collections.abc import Container, Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np
import onnx

from opforge.dtypes import DType
from ops.paging import spilled
from workers.graph.builder import GraphBuilder, Value
from workers.graph.model import Model, attributes, reads
from workers.graph.rewriting import Rewriter
from workers.verification.dataflow import QUANTISERS, RANKINGS, ROUNDINGS, is_discontinuous, traits_behind
from workers.verification.oracles import ORACLES
from workers.verification.samples import POOL_SIZE

# Of a value. Well above a layer's rounding, and far below a network's tolerance.
NUDGES = {"float16": 2.0**-10, "float32": 2.0**-17, "float64": 2.0**-40}
# Smaller constants are settings, such as a Resize's scales, unless a sum of products reads them.
MIN_NUDGED_WEIGHT = 9
# Their results are nudged too, as the errors of two that read one input do not cancel.
SUMS = {"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"}
# Their errors follow the largest result, even where the right one is 0 whatever the input.
TRANSFORMS = {"DFT", "STFT"}
SCALINGS = {"Div", "Mul"}


def perturbed_runs(
    model: Model, oracle: str, inputs: Sequence[np.ndarray], dither: float, folder: Path
) -> Iterator[list[np.ndarray]]:
    """Quantisers round as if their values were up to `dither` steps off. It ends if the oracle fails.

    The runs come in pairs of opposite signs, so that one of the two tips a tie.
    """
    factors = {name for node in model.nodes if node.op_type in SUMS for name in node.input}
    for trial in count():
        random, sign = np.random.default_rng(trial // 2), (-1) ** trial
        weights = {
            name: spilled(_nudged(array, random, sign))
            for name, array in model.weights.items()
            if array.size >= MIN_NUDGED_WEIGHT or name in factors
        }
        changed = _dithered(replace(model, weights=model.weights | weights, tensors={}), random, sign, dither)
        try:
            results = ORACLES[oracle](changed, folder)([_nudged(array, random, sign) for array in inputs])
        except Exception:  # Neither oracle has a base class for its errors.
            return
        yield results


@np.errstate(all="ignore")
def _nudged(array: np.ndarray, random: np.random.Generator, sign: int) -> np.ndarray:
    """Whole numbers stay, since masks and counts are exact."""
    if array.dtype.name not in NUDGES:
        return array
    factors = 1 + sign * NUDGES[array.dtype.name] * random.standard_normal(min(array.size, POOL_SIZE))
    return np.where(array == np.rint(array), array, array * np.resize(factors.astype(array.dtype), array.shape))


def _scaled_integers(g: Rewriter, varying: Container[str]) -> set[str]:
    """The tensors in which integers first become real values: by a dequantiser, or by a scale after a cast or rounding.

    Integers have no last bits to change, so these take the place of inputs. Else nothing would move a sum of them that
    cancels, which floats leave at 1e-7 and integers at 0.
    """
    whole, maybe_whole, scaled = set[str](), set[str](), set[str]()
    for node in g.model.nodes:
        results = [name for name in node.output if name in varying]
        if node.op_type == "DequantizeLinear":
            scaled.update(results)
        elif node.op_type in ROUNDINGS or (node.op_type == "Cast" and _is_integer(g.operands(node)[0])):
            whole.update(results)
            maybe_whole.update(results)
        elif node.op_type in SUMS and not maybe_whole.isdisjoint(node.input):
            # The weights are its scales, and those that a node computes have not moved yet.
            scaled.update(name for name in node.input if name and name not in varying)
        elif not maybe_whole.isdisjoint(node.input):
            maybe_whole.update(results)
            if not whole.isdisjoint(node.input):
                (scaled if node.op_type in SCALINGS else whole).update(results)
    return scaled


def _unrounded(model: Model) -> set[str]:
    """The tensors that reach an output or a sum of products before any quantiser, rounding or threshold."""
    reached = set(model.outputs)
    for node in reversed(model.nodes):
        if node.op_type in SUMS or not (reached.isdisjoint(node.output) or is_discontinuous(node)):
            reached.update(reads(node))
    return reached


def _is_integer(x: Value) -> bool:
    return x.dtype is not None and DType(x.dtype).is_integer


def _dithered(model: Model, random: np.random.Generator, sign: int, dither: float) -> Model:
    kinds = {*SUMS, *TRANSFORMS, *RANKINGS, *(QUANTISERS if dither else ())}
    if {*kinds, *ROUNDINGS, "Cast", "DequantizeLinear"}.isdisjoint(node.op_type for node in model.nodes):
        return model
    g, varying = Rewriter(model), traits_behind(model)

    def noise(like: Value, size: float) -> Value:
        drawn = g.RandomUniformLike(g.cast(like, "float32"), low=-size, high=size, seed=float(random.integers(2**20)))
        return g.cast(drawn * sign, like.dtype)

    def moved(node: onnx.NodeProto, operands: list[Value]) -> tuple[int, Value]:
        x = operands[0]
        if node.op_type in RANKINGS:
            scores = operands[at := RANKINGS[node.op_type]]
            return at, scores * (1 + noise(scores, NUDGES[str(scores.dtype)])) if scores.dtype in NUDGES else scores
        if (position := QUANTISERS[node.op_type]) is None:
            return 0, x + noise(x, dither) * (g.ReduceMax(x) - g.ReduceMin(x)) / 255
        scale = operands[position]
        if x.dtype in NUDGES:
            if x.shape and scale.shape and len(scale.shape) == 1 and not attributes(node).get("block_size"):
                steps = g.Reshape(scale, [-1] + [1] * (x.rank - 1 - attributes(node).get("axis", 1) % x.rank))
            else:
                steps = g.ReduceMin(scale, keepdims=0)
            return 0, x + noise(x, dither) * g.cast(steps, x.dtype)
        # An integer layer rounds inside, where only its scale reaches. 128 steps from zero, this is the same.
        return position, scale * (1 + noise(scale, dither / 128))

    def all_nudged(_: GraphBuilder, x: Value) -> Value:
        return x * (1 + noise(x, NUDGES[str(x.dtype)]))

    def nudged(_: GraphBuilder, x: Value) -> Value:
        return g.Where(g.Equal(x, g.Round(x)), x, all_nudged(g, x))

    def blurred(_: GraphBuilder, x: Value) -> Value:
        return x + noise(x, NUDGES[str(x.dtype)]) * g.ReduceMax(g.Abs(x), keepdims=0)

    # What is only rounded again gets no noise: its ties are allowed for, and all else must stay exact.
    scaled = _scaled_integers(g, varying) & _unrounded(model)

    def step(node: onnx.NodeProto) -> list[onnx.NodeProto]:
        operands = g.operands(node)
        if not scaled.isdisjoint(node.output[:1]) and g.values[node.output[0]].dtype in NUDGES:
            # A dequantised value is an amount even where its scale is whole, and its products with weights round.
            return g.after(node, all_nudged if node.op_type == "DequantizeLinear" else nudged)
        if node.op_type not in kinds or node.output[0] not in varying or any(x and not x.dtype for x in operands):
            return [node]
        if node.op_type in SUMS | TRANSFORMS:
            # ONNX infers no dtype for a transform of unknown rank.
            g.values[node.output[0]].dtype = operands[0].dtype
            change = nudged if node.op_type in SUMS else blurred
            return [node] if operands[0].dtype not in NUDGES else g.after(node, change)
        g.nodes, twin = [], deepcopy(node)
        position, operand = moved(node, operands)
        twin.input[position] = operand.name
        return [*g.nodes, twin]

    return g.rewrite(step)
