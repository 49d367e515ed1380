"""The oracle's registered ops: by their NumPy references, and for ONNX's by ONNX Runtime or ONNX's own reference."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx.reference
from onnx import helper

from ops.dsl.error_bounds import NONE, Estimate, distance, rounded, unknown_where
from ops.dsl.primitives import OutOfRange
from ops.dsl.traced import Apply, OnnxNode
from ops.library.stock import STOCK
from ops.onnx_runtime import open_session

# Of a value and of the largest value, as for a model of one node.
ONNX_TOLERANCES = {"float16": 4e-3, "float32": 1e-5, "float64": 1e-6}
# Draws of inputs that are moved by their error bound, each tried in both directions.
DRAWS = 4
Run = Callable[[Sequence[Any]], list[np.ndarray]]


class NoOracle(Exception):
    """Nothing here can run this op."""


def estimate_op(operation: Apply | OnnxNode, inputs: Sequence[Estimate | None], with_bounds: bool) -> list[Estimate]:
    run = partial(_reference, operation) if isinstance(operation, Apply) else _onnx_run(operation)
    arrays = [each and each.values for each in inputs]
    results = run(arrays)
    if not with_bounds:
        return list(map(Estimate, results))
    estimates = []
    for values, spread in zip(results, _spreads(run, inputs, results), strict=True):
        if values.dtype.kind != "f":
            error_bound = unknown_where(spread > 0)
        elif isinstance(operation, OnnxNode) or operation.definition.name == STOCK.name:
            size, share = np.abs(values, dtype="float64"), ONNX_TOLERANCES[values.dtype.name]
            finite = np.where(np.isfinite(size), size, 0)
            error_bound = rounded(values, spread + share * (finite + finite.max(initial=0)), 2)
        else:
            ulps = operation.definition.ulps + 2 * (spread > 0)
            error_bound = rounded(values, spread + _cancellation(operation, arrays), ulps)
        estimates.append(Estimate(values, error_bound))
    return estimates


def _cancellation(operation: Apply, arrays: Sequence[Any]) -> np.ndarray:
    if operation.definition.magnitude is None:
        return NONE
    step = float(np.finfo(np.result_type(operation.outputs[0].dtype, "float32")).eps)
    share = max(operation.definition.ulps * step, 1e-11)
    return share * np.nan_to_num(operation.definition.magnitude(*arrays, **operation.attrs), nan=0)


def _spreads(run: Run, inputs: Sequence[Estimate | None], results: Sequence[np.ndarray]) -> list[np.ndarray]:
    """What an op makes of its inputs' error bound is found by trying."""
    if all(each is None or each.is_exact for each in inputs):
        return [NONE] * len(results)
    random, tries = np.random.default_rng(0), []
    for draw in range(DRAWS):
        signs = [random.choice([-1, 1], each.values.shape) if each and draw else 1 for each in inputs]
        for way in (1, -1):
            try:
                tries.append(run([each and _moved(each, sign * way) for each, sign in zip(inputs, signs, strict=True)]))
            except OutOfRange:
                return [np.array(np.inf)] * len(results)
    return [2 * reduce(np.maximum, (distance(each[n], result) for each in tries)) for n, result in enumerate(results)]


def _moved(operand: Estimate, sign: Any) -> np.ndarray:
    values = operand.values
    if operand.is_exact:
        return values
    if values.dtype.kind == "f":
        return np.asarray(values + 2 * sign * operand.error_bound).astype(values.dtype)
    moved = ~values if values.dtype == bool else values + np.array(sign).astype(values.dtype)
    return np.where(operand.error_bound > 0, moved, values)


def _reference(operation: Apply, arrays: Sequence[Any]) -> list[np.ndarray]:
    assert operation.definition.reference is not None
    found = operation.definition.reference(*arrays, **operation.attrs)
    pairs = zip(found if isinstance(found, list | tuple) else [found], operation.outputs, strict=True)
    return [np.asarray(result).astype(output.dtype).reshape(output.shape) for result, output in pairs]


def _onnx_run(operation: OnnxNode) -> Run:
    def ports(names: Sequence[str], tensors: Sequence[Any]) -> list[onnx.ValueInfoProto]:
        present = ((name, each) for name, each in zip(names, tensors, strict=True) if each)
        return [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(t.dtype)), t.shape)
            for name, t in present
        ]

    inputs, outputs = ports(operation.node.input, operation.inputs), ports(operation.node.output, operation.outputs)
    graph = helper.make_graph([operation.node], "op", inputs, outputs)
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", operation.opset)])
    # Neither library has a base class for its errors.
    try:
        session: Any = open_session(model.SerializeToString())
    except Exception:
        try:
            session = onnx.reference.ReferenceEvaluator(model)
        except Exception as error:
            raise NoOracle(f"no oracle runs onnx.{operation.node.op_type} ({str(error)[:200]})") from None

    def run(arrays: Sequence[Any]) -> list[np.ndarray]:
        named = zip(operation.node.input, arrays, strict=True)
        feeds = {name: np.array(each, order="C") for name, each in named if name}
        try:
            found = zip(session.run(None, feeds), operation.outputs, strict=True)
            return [np.asarray(each).astype(tensor.dtype).reshape(tensor.shape) for each, tensor in found]
        except Exception as error:
            raise OutOfRange(f"onnx.{operation.node.op_type} refuses the data: {str(error)[:200]}") from None

    return run
