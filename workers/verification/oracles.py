"""ONNX Runtime or, where that cannot run a model or is known to be wrong, ONNX's reference."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx.reference
from onnxruntime import ExecutionOrder, GraphOptimizationLevel, InferenceSession

from ops.onnx_runtime import open_session, with_bfloat16_arrays
from workers.graph.model import Model, every_node, is_dilated_and_padded_to_same
from workers.graph.saving import annotated, save_apart, types_in
from workers.graph.types import Dims
from workers.graph.unsigned_weights import with_unsigned_weights
from workers.verification.block_rounding import with_explicit_rounding
from workers.verification.custom_nodes import in_pieces, reference_ops
from workers.verification.dataflow import constants
from workers.verification.inputs import Recipe, is_dynamic, recipes
from workers.verification.reference_loop import Loop
from workers.verification.seeded import is_seeded
from workers.verification.verdict import NotRun, Run

# By default it rounds the activations before 4-bit weights to 8 bits, in any file.
OPTIMIZED = {"session.qdq_matmulnbits_accuracy_level": "0"}


def onnxruntime_run(path: Path, is_optimized: bool = False) -> Run:
    # In the file's order. By default it dequantises every layer's weights before it runs the first.
    options: dict[str, Any] = {"execution_order": ExecutionOrder.PRIORITY_BASED}
    if is_optimized:
        options["config"] = OPTIMIZED
    else:
        # The graph as it is written, which also loads sooner and copies no weights.
        options["graph_optimization_level"] = GraphOptimizationLevel.ORT_DISABLE_ALL
        options["config"] = {"session.disable_prepacking": "1"}
    return default_onnxruntime_run(path, enable_cpu_mem_arena=False, enable_mem_pattern=False, **options)


def default_onnxruntime_run(path: Path, **options: Any) -> Run:
    session = open_session(path, **options)
    return _runner(with_bfloat16_arrays(session), [port.name for port in session.get_inputs()])


def _load_in_onnxruntime(model: Model, folder: Path) -> Run:
    model = with_explicit_rounding(with_unsigned_weights(model))
    if model.uses or any(map(is_seeded, model.nodes)):
        return in_pieces(model, folder, onnxruntime_run)
    return onnxruntime_run(save_apart(model, folder))


def _load_in_reference(model: Model, folder: Path) -> Run:
    def load(path: Path) -> Run:
        evaluator = onnx.reference.ReferenceEvaluator(onnx.load(path), new_ops=[Loop, *reference_ops(model)])
        return _runner(evaluator, evaluator.input_names)

    return in_pieces(model, folder, load) if any(map(is_seeded, model.nodes)) else load(save_apart(model, folder))


def _runner(session: InferenceSession, names: list[str]) -> Run:
    @np.errstate(all="ignore")
    def run(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        try:
            return [np.asarray(each) for each in session.run(None, dict(zip(names, inputs, strict=True)))]
        except Exception as error:  # Neither library has a base class for its errors.
            raise RuntimeError(str(error)) from None

    return run


ORACLES = {"onnxruntime": _load_in_onnxruntime, "onnx.reference": _load_in_reference}


@dataclass(frozen=True)
class Oracle:
    name: str
    run: Run
    recipe: Recipe
    # The positive inputs that showed it to run, and its outputs for them.
    inputs: list[np.ndarray]
    outputs: list[np.ndarray]


def crops_past_the_end(pads: np.ndarray, shape: Dims | None) -> bool:
    """Whether a Pad takes more from one side of an axis than there is. ONNX Runtime then writes outside its buffers."""
    sides = pads.reshape(2, -1).min(0)
    return len(shape or ()) == len(sides) and any(n and -pad > n for pad, n in zip(sides, shape or (), strict=True))


def _has_pad_past_the_end(model: Model) -> bool:
    nodes = [node for node in model.nodes if node.op_type == "Pad" and len(node.input) > 1]
    known = constants(model) if nodes else {}
    crops = [(node.input[0], pads) for node in nodes if ((pads := known.get(node.input[1], np.zeros(0))) < 0).any()]
    types = types_in(annotated(model)) if crops else {}
    return any(name in types and crops_past_the_end(pads, types[name].shape) for name, pads in crops)


def find_oracle(model: Model, folder: Path, like: Sequence[Any] = (), names: Iterable[str] = ORACLES) -> Oracle:
    """An implementation, and inputs that it runs on. Dynamic sizes are first tried as `like` has them."""
    failures = []
    if any(map(is_dilated_and_padded_to_same, every_node(model.nodes))) or _has_pad_past_the_end(model):
        names = [name for name in names if name != "onnxruntime"]
    for name in names:
        try:
            run = ORACLES[name](replace(model, tensors={}), folder)
        except Exception as error:
            failures.append(f"{name}: {str(error)[:300]}")
            continue
        random = np.random.default_rng(2)
        for recipe in recipes(model, [getattr(each, "shape", each) for each in like]):
            try:
                inputs = recipe.draw("positive", random)
                return Oracle(name, run, recipe, inputs, run(inputs))
            except RuntimeError as error:
                failures.append(f"{name}: {str(error)[:300]}")
        if is_dynamic(model):
            problem = f"no sizes were found for the dynamic dimensions ({failures[-1] if failures else 'none fit'})"
            raise NotRun(f'{problem}; send a sample.npz, or give them in "inputs"')
    raise NotRun(f"no oracle runs this model ({'; '.join(dict.fromkeys(failures[:1] + failures[-1:]))})")
