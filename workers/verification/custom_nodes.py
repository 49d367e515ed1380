"""Run a model that has custom or seeded nodes. NumPy evaluates those, whatever a build or an export made of them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.reference.op_run import OpRun

from opforge.errors import InputError
from workers.graph.custom.uses import DOMAIN, OP_TYPE, Use, use_of
from workers.graph.model import Model, reads
from workers.graph.saving import save_apart
from workers.graph.types import TensorType
from workers.verification.seeded import draw, is_seeded
from workers.verification.verdict import Run


def _evaluate(use: Use, node: onnx.NodeProto, arrays: Sequence[np.ndarray], model: Model) -> list[np.ndarray]:
    try:
        return use.evaluate(arrays, [name in model.weights for name in node.input])
    except InputError:
        # It needs the value of an input that a build works out from shapes.
        return use.evaluate(arrays, [True] * len(arrays))


def _apart(node: onnx.NodeProto, model: Model) -> str | None:
    return node.output[0] if is_seeded(node) or use_of(node, model.uses) else None


def in_pieces(model: Model, folder: Path, load: Callable[[Path], Run]) -> Run:
    """Each stretch of standard nodes is a model of its own, which is loaded once its inputs' dtypes are seen."""
    stretches = [list(nodes) for _, nodes in groupby(model.nodes, lambda node: _apart(node, model))]
    last_reads = {name: number for number, nodes in enumerate(stretches) for node in nodes for name in reads(node)}
    last_reads |= dict.fromkeys(model.outputs, len(stretches))
    loaded: dict[int, Run] = {}

    def run_stretch(number: int, known: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        nodes = stretches[number]
        if is_seeded(nodes[0]):
            return {nodes[0].output[0]: draw(nodes[0], [known[name] for name in nodes[0].input])}
        if use := use_of(nodes[0], model.uses):
            results = _evaluate(use, nodes[0], [known[name] for name in nodes[0].input], model)
            return dict(zip(nodes[0].output, results, strict=False))
        read = [name for name in dict.fromkeys(name for node in nodes for name in reads(node)) if name in known]
        inputs = [name for name in read if name not in model.weights]
        outputs = [name for node in nodes for name in node.output if last_reads.get(name, 0) > number]
        if outputs and number not in loaded:
            ports = {name: TensorType(known[name].dtype.name, (None,) * known[name].ndim) for name in inputs}
            weights = {name: model.weights[name] for name in read if name in model.weights}
            piece = replace(model, inputs=ports, nodes=nodes, outputs=outputs, weights=weights, tensors={})
            loaded[number] = load(save_apart(piece, folder / f"piece-{number}"))
        return dict(zip(outputs, loaded[number]([known[name] for name in inputs]), strict=True)) if outputs else {}

    def run(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        known = model.weights | dict(zip(model.inputs, inputs, strict=True))
        try:
            for number in range(len(stretches)):
                known |= run_stretch(number, known)
                known = {name: array for name, array in known.items() if last_reads.get(name, 0) > number}
        except Exception as error:  # ONNX Runtime has no base class for its errors.
            raise RuntimeError(str(error)) from None
        return [known[name] for name in model.outputs]

    return run


def reference_ops(model: Model) -> list[type[OpRun]]:
    """For ONNX's reference, which also reaches custom nodes inside loops and branches."""

    def run(self: Any, *arrays: np.ndarray, use: int) -> tuple[np.ndarray, ...]:
        results = _evaluate(model.uses[use], self.onnx_node, list(map(np.asarray, arrays)), model)
        return tuple(results[: len(self.onnx_node.output)])

    return [type(OP_TYPE, (OpRun,), {"op_domain": DOMAIN, "_run": run})] if model.uses else []
