"""Sample inputs, and what an independent implementation gives for them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
import onnx.reference
import onnxruntime

from opforge.graph import Call, Tensor
from workers.compiler.comparison import Expected

# A prime, so that a large sample repeats at a distance that no wrong stride is likely to have.
POOL_SIZE = 65_537
# For a network: relative to the value, and to the output's largest value.
NETWORK_TOLERANCES = {"float16": (2e-2, 1e-2), "float32": (1e-3, 1e-4), "float64": (1e-6, 1e-7)}
SINGLE_NODE_TOLERANCES = {"float16": (4e-3, 2e-3), "float32": (1e-5, 1e-5), "float64": (1e-6, 1e-7)}
NEAR_TIES = 1e-3
# ONNX Runtime's Sigmoid comes in steps of 2**-24 however small it is, and may be a few of them off.
SIGMOID_ERROR = 2.0**-22
# float64 sums have no wider type to accumulate in.
FLOAT64_SUM_TOLERANCE = 1e-11


class NoOracle(Exception):
    pass


@dataclass(frozen=True)
class Case:
    sample: str
    oracle: str
    inputs: list[np.ndarray]
    outputs: list[Expected]


def _special_values(dtype: np.dtype) -> np.ndarray:
    if dtype.kind != "f":
        limits = np.iinfo(dtype)
        return np.array(
            [n for n in (0, 1, -1, 2, -2, 7, -7, limits.min, limits.min + 1, limits.max) if n >= limits.min], dtype
        )
    info = np.finfo(dtype)
    denormals = [info.smallest_subnormal, info.tiny / 3]
    sizes = np.array([0, *denormals, info.tiny, 1e-4, 0.5, 1, 1.5, 2, 2.5, 3, 88, 100, info.max, np.inf, np.nan], dtype)
    return np.concatenate([sizes, -sizes])


def sample(tensor: Tensor, kind: str, random: np.random.Generator, integers: tuple[int, int] = (1, 9)) -> np.ndarray:
    dtype, count = np.dtype(tensor.dtype), min(tensor.size, POOL_SIZE)
    pool: np.ndarray
    if dtype.kind == "b":
        pool = random.random(count) < 0.5
    elif kind == "special":
        pool = random.choice(_special_values(dtype), count)
    elif dtype.kind == "f":
        pool = random.standard_normal(count) if kind == "signed" else random.lognormal(0, 0.5, count)
    else:
        pool = random.integers(*integers, count, endpoint=True)
    return np.resize(pool.astype(dtype), tensor.shape)


def reference_cases(call: Call) -> Iterator[Case]:
    """An op against its definition's NumPy reference."""
    definition, (output,) = call.definition, call.outputs
    assert definition.reference is not None
    tensors = [tensor for tensor in call.inputs if tensor is not None]
    random = np.random.default_rng(0)
    # What a sum of huge values gives depends on its order.
    for kind in ("signed", "positive") if definition.magnitude else ("signed", "positive", "special"):
        integers = (-100, 100) if kind == "signed" else (1, 9)
        arrays = [sample(t, kind, random, integers) if t.value is None else t.value for t in tensors]
        with np.errstate(all="ignore"):
            values = np.asarray(definition.reference(*arrays, **call.attrs)).astype(output.dtype)
            magnitude = (
                definition.magnitude(*arrays, **call.attrs)
                if definition.magnitude and values.dtype.kind == "f"
                else None
            )
        inputs = [array for array, tensor in zip(arrays, tensors, strict=True) if tensor.value is None]
        yield Case(
            kind,
            "numpy",
            inputs,
            [_within_ulps(values.reshape(output.shape) if not output.shape else values, definition.ulps, magnitude)],
        )


def _within_ulps(values: np.ndarray, ulps: int, magnitude: np.ndarray | None) -> Expected:
    if values.dtype.kind != "f" or not ulps:
        return Expected(values)
    info = np.finfo(values.dtype)
    working = ulps * float(np.finfo(np.result_type(values.dtype, "float32")).eps)
    # float16 is computed in float32 and rounded once.
    steps = 1 if values.dtype == "float16" else ulps
    denormals = steps * float(info.smallest_subnormal)
    if magnitude is None:
        return Expected(values, steps * float(info.eps), denormals)
    return Expected(
        values, float(info.eps), max(working, FLOAT64_SUM_TOLERANCE) * np.nan_to_num(magnitude, nan=0) + denormals
    )


def onnx_cases(model: onnx.ModelProto, inputs: Sequence[Tensor]) -> Iterator[Case]:
    """A model against ONNX Runtime or, where that cannot run it, ONNX's reference."""
    random, failures = np.random.default_rng(0), []
    for oracle, start in (("onnxruntime", _onnxruntime_session), ("onnx.reference", onnx.reference.ReferenceEvaluator)):
        # Integers may be indices or divisors. Take the widest range that the oracle accepts.
        for integers in ((1, 9), (0, 1), (0, 0)):
            samples = {kind: [sample(t, kind, random, integers) for t in inputs] for kind in ("signed", "positive")}
            try:
                session = start(model)
                with np.errstate(all="ignore"):
                    results = [
                        session.run(None, {t.name: a for t, a in zip(inputs, arrays, strict=True)})
                        for arrays in samples.values()
                    ]
            except Exception as error:  # Neither library has a base class for its errors.
                failures.append(f"{oracle}: {str(error)[:300]}")
                if any(tensor.dtype.startswith(("int", "uint")) for tensor in inputs):
                    continue
                break
            for (kind, arrays), outputs in zip(samples.items(), results, strict=True):
                yield Case(
                    kind, oracle, arrays, [_relative_to_scale(np.asarray(each), model, inputs) for each in outputs]
                )
            return
    raise NoOracle(f"no oracle runs this model ({failures[0]}; {failures[-1]})")


def _onnxruntime_session(model: onnx.ModelProto) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    # The graph as it is written, which also loads sooner.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def _relative_to_scale(values: np.ndarray, model: onnx.ModelProto, inputs: Sequence[Tensor]) -> Expected:
    is_network = len(model.graph.node) > 1
    stored = (onnx.helper.tensor_dtype_to_np_dtype(each.data_type).name for each in model.graph.initializer)
    floats = {
        dtype for dtype in (values.dtype.name, *(t.dtype for t in inputs), *stored) if dtype in NETWORK_TOLERANCES
    }
    if values.dtype.kind != "f":
        # A class or a mask that comes from floats may fall the other way on a near tie.
        return Expected(values, near_ties=NEAR_TIES if floats and is_network else 0)
    rtol, of_scale = (NETWORK_TOLERANCES if is_network else SINGLE_NODE_TOLERANCES)[min(floats)]
    scale = float(np.abs(values).max(where=np.isfinite(values), initial=0))
    has_sigmoid = any(node.op_type == "Sigmoid" for node in model.graph.node)
    return Expected(
        values, rtol, of_scale * scale + (SIGMOID_ERROR if has_sigmoid else float(np.finfo(values.dtype).tiny))
    )
