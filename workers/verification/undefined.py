"""Find the values that a model leaves undefined on some inputs, where right implementations may differ.

ONNX does not say what a maximum, a ranking or a quantiser makes of a NaN, nor what a cast makes of a float that the
integer cannot hold. So the model is run with numbers in those places, and what then changes has depended on them.
"""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from opforge.dtypes import DType
from workers.graph.builder import GraphBuilder, Value
from workers.graph.model import Model
from workers.graph.rewriting import Rewriter
from workers.verification.dataflow import is_network, traits_behind
from workers.verification.oracles import ORACLES
from workers.verification.verdict import Case

# Each fits every integer once it is made positive.
STAND_INS = (100, -100, 1)
# The position of the float that makes each truncate, if its result is an integer.
TRUNCATING = {"Cast": 0, "CastLike": 0, "Pow": 1}


def undefined_values(model: Model, case: Case, folder: Path) -> dict[str, np.ndarray]:
    """A mask for each output that has any."""
    masks = {name: np.zeros(each.values.shape, bool) for name, each in case.outputs.items()}
    for stand_in in STAND_INS:
        try:
            results = ORACLES[case.oracle](_defined(replace(model, tensors={}), stand_in), folder)(case.inputs)
        except Exception:  # Neither oracle has a base class for its errors.
            continue
        for (name, expected), values in zip(case.outputs.items(), results, strict=True):
            masks[name] |= values != expected.values if values.shape == expected.values.shape else True
    return {name: mask for name, mask in masks.items() if mask.any()}


def _defined(model: Model, stand_in: int) -> Model:
    g, varying = Rewriter(model), traits_behind(model)

    def fits(x: Value, dtype: str) -> Value:
        wide, limits = g.cast(x, "float64"), np.iinfo(dtype)
        return g.And(g.Greater(wide, limits.min - 1.0), g.Less(wide, limits.max + 1.0))

    def held_operands(node: onnx.NodeProto, operands: Sequence[Value], dtype: str) -> list[Value]:
        """Of a node that makes integers of floats."""
        x = operands[0]
        if node.op_type != "Pow":
            return [g.Where(fits(x, dtype), x, abs(stand_in))]
        is_held = fits(g.Pow(g.cast(x, "float64"), g.cast(operands[1], "float64")), dtype)
        return [g.Where(is_held, x, abs(stand_in)), g.Where(is_held, operands[1], 1)]

    def without_nan(_: GraphBuilder, x: Value) -> Value:
        return g.Where(g.Equal(x, x), x, stand_in)

    def rule(node: onnx.NodeProto) -> list[onnx.NodeProto]:
        if node.output[0] not in varying:
            return [node]
        operands, dtype = g.operands(node), DType(g.values[node.output[0]].dtype)
        source = operands[TRUNCATING[node.op_type]] if node.op_type in TRUNCATING else None
        if source and DType(source.dtype).is_float and dtype.is_integer:
            g.nodes, twin = [], deepcopy(node)
            held = held_operands(node, operands, dtype)
            twin.input[: len(held)] = [each.name for each in held]
            return [*g.nodes, twin]
        # A lone op's own NaN is what it must give.
        return g.after(node, without_nan) if dtype.is_float and is_network(model) else [node]

    return g.rewrite(rule)
