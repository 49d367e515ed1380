"""Check a model segment by segment, where its outputs hide its layers or rounding makes them noisy.

A second build gives the tensors at the cuts as outputs too. The oracle starts each segment from the build's own values,
so a tie that fell the other way in one segment does not reach the next, and each can be held to the tight tolerance.
"""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from opforge.dtypes import DType
from opforge.plugin import DTYPES
from workers.graph.block_quantization import rounds_activations
from workers.graph.model import Model, attributes, reads, rename, subgraphs
from workers.graph.saving import annotated, types_in
from workers.graph.types import TensorType
from workers.verification.comparison import Expected
from workers.verification.dataflow import LAYERS, QUANTISERS, SATURATIONS, is_discontinuous, is_network, traits_behind
from workers.verification.noise import judge_with_noise
from workers.verification.oracles import ORACLES
from workers.verification.perturbation import perturbed_runs
from workers.verification.tolerances import Tolerances
from workers.verification.verdict import Case, Mismatch

GIVEN = "{}#given"


def inner_tensors(model: Model) -> dict[str, str]:
    """The dtype of each tensor that depends on the inputs' values and could be an output, in running order."""
    types, varying = types_in(annotated(model)), traits_behind(model)
    dtypes = {name: types.get(name, TensorType()).dtype for node in model.nodes for name in node.output}
    # Inference loses them behind ONNX Runtime's own ops. The activations have the dtype of the scales.
    for x, _, scales, *_ in (node.input for node in model.nodes if rounds_activations(node)):
        if x in dtypes and scales in model.weights:
            dtypes[x] = model.weights[scales].dtype.name
    return {name: dtype for name, dtype in dtypes.items() if name in varying and dtype and dtype in DTYPES}


def discontinuities(model: Model) -> dict[str, str]:
    """Cuts behind each quantiser, and before each selection, rounding or threshold."""
    nodes = list(filter(is_discontinuous, model.nodes))
    inner = inner_tensors(model) if nodes else {}
    rounded = {name for node in nodes if node.op_type in QUANTISERS for name in node.output}
    # float8 can be no output, so its quantiser counts as a rounding.
    read = {
        name for node in nodes if node.op_type not in QUANTISERS or node.output[0] not in inner for name in reads(node)
    }
    return {name: dtype for name, dtype in inner.items() if name in rounded or (name in read and DType(dtype).is_float)}


def last_nodes(model: Model, op_types: set[str]) -> list[onnx.NodeProto]:
    """Those of these types that have no layer between them and an output."""
    reached, found = set(model.outputs), []
    for node in reversed(model.nodes):
        if node.op_type not in LAYERS and not reached.isdisjoint(node.output):
            reached.update(reads(node))
            found += [node] * (node.op_type in op_types)
    return found


def saturations(model: Model) -> dict[str, str]:
    """Cuts before the last softmaxes, sigmoids and the like."""
    read = {node.input[0] for node in last_nodes(model, SATURATIONS)}
    return {name: dtype for name, dtype in inner_tensors(model).items() if name in read}


class Segments:
    """`probe` is the model to build. `cuts` has the dtype of each tensor to cut at."""

    def __init__(self, model: Model, cuts: Mapping[str, str], oracle: str, folder: Path) -> None:
        self.cuts, self.oracle, self.folder = cuts, oracle, folder
        self.probe = replace(model, outputs=[*model.outputs, *(name for name in cuts if name not in model.outputs)])
        nodes = [each for node in model.nodes for each in _reading_given(node, cuts)]
        self.quantisers = [node for node in nodes if node.op_type == "QuantizeLinear" and node.output[0] in cuts]
        inputs = model.inputs | {GIVEN.format(name): TensorType(dtype) for name, dtype in cuts.items()}
        operands = (name for node in self.quantisers for name in node.input[:2])
        extra = [name for name in operands if name not in inputs and name not in model.weights]
        outputs = list(dict.fromkeys([*self.probe.outputs, *extra]))
        self.model = replace(model, inputs=inputs, nodes=nodes, outputs=outputs, tensors={})
        self.tolerances = Tolerances(self.model, is_network(model))
        self.run = ORACLES[oracle](self.model, folder / "segments")

    def case(self, whole: Case, results: Mapping[str, np.ndarray]) -> Case:
        """What each segment should have given, from the probe's `results` on the inputs of `whole`."""
        inputs = [*whole.inputs, *(results[name] for name in self.cuts)]
        expected = self.tolerances.around(self.run(inputs))
        known = self.model.weights | dict(zip(self.model.inputs, inputs, strict=True))
        known |= {name: each.values for name, each in expected.items()}
        for node in self.quantisers:
            x = expected.get(node.input[0]) or self.tolerances.expected(node.input[0], known[node.input[0]])
            atol = _steps_at_ties(x, known[node.input[1]], **attributes(node))
            expected[node.output[0]] = Expected(known[node.output[0]], 0, atol)
        return replace(whole, inputs=inputs, outputs={name: expected[name] for name in self.probe.outputs})

    def judge(self, whole: Case, results: Mapping[str, np.ndarray]) -> float:
        try:
            case = self.case(whole, results)
        except RuntimeError as error:
            raise Mismatch(whole, f"the oracle fails on its inner tensors: {str(error).strip()[-300:]}", {}) from None
        judged = replace(self.model, outputs=self.probe.outputs)
        trials = perturbed_runs(judged, self.oracle, case.inputs, 0, self.folder / "perturbed")
        return judge_with_noise(results, case, self.tolerances, case.values, trials)


def _reading_given(node: onnx.NodeProto, cuts: Mapping[str, str]) -> list[onnx.NodeProto]:
    twin = deepcopy(node)
    given = {name: GIVEN.format(name) for name in reads(node) if name in cuts}
    twin.input[:] = [given.get(name, name) for name in node.input]
    for graph in subgraphs(twin):
        rename(graph.node, given)
    if node.op_type != "DynamicQuantizeLinear" or not all(name in cuts for name in node.output):
        return [twin]
    # Its zero point is rounded too, and every integer follows that.
    twin.output[0] += "#unused"
    operands = [twin.input[0], *map(GIVEN.format, node.output[1:])]
    return [twin, helper.make_node("QuantizeLinear", operands, node.output[:1], f"{node.output[0]}#rounding")]


@np.errstate(all="ignore")
def _steps_at_ties(x: Expected, scale: np.ndarray, *, axis: int = 1, block_size: int = 0, **_: object) -> np.ndarray:
    """How many steps each integer may be off: none, unless the float that it rounds is at a tie."""
    if block_size:
        scale = np.repeat(scale, block_size, axis).take(range(x.values.shape[axis]), axis)
    else:
        scale = scale.reshape([-1, *[1] * (x.values.ndim - 1 - axis % x.values.ndim)] if scale.size > 1 else [])
    steps = x.values.astype("float32") / scale
    error = (x.atol + np.spacing(np.abs(x.values))) / np.abs(scale)
    return np.nan_to_num(np.floor(0.5 + np.abs(steps - np.rint(steps)) + error), nan=0, posinf=0)
