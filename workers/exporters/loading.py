"""Find every node that keeps a runtime from loading a model. The runtime itself stops at the first."""

import re
from collections.abc import Callable
from pathlib import Path

import onnx

from opforge.errors import InputError, invalid
from opforge.manifest import RefusedNode
from ops.library.onnx import unsupported
from workers.exporters.isolation import Hang
from workers.graph.folding import is_standard
from workers.graph.model import Model, reads
from workers.graph.refusals import NodesRefused, refused_node
from workers.graph.rewriting import Rewriter
from workers.graph.saving import MAX_SMALL_WEIGHT, save_apart
from workers.graph.types import TensorType

# Raises RuntimeError if it cannot load the file.
Load = Callable[[Path], object]


def why_not_loaded(model: Model, runtime: str, load: Load, error: Exception | None, scratch: Path) -> InputError:
    """Each kind of node is loaded alone. `error` is the runtime's on the whole model, if that was tried."""
    typed, refused = Rewriter(model), {(node.name, node.type): node for node in model.refused}
    verdicts: dict[bytes, RuntimeError | None] = {}
    # OpenVINO takes a sequence only together with what reads it, so alone it would always be at fault.
    sequences_load = "Sequence" not in str(error)
    for node in model.nodes:
        if sequences_load and any(typed.values[name].dtype == "sequence" for name in node.output if name):
            continue
        if alone := _alone(node, typed, model):
            kind = _kind_of(alone)
            if kind not in verdicts:
                verdicts[kind] = _load_error(alone, load, scratch)
            if fault := verdicts[kind]:
                origin = model.origin(node)
                refused.setdefault(origin, refused_node(*origin, _refusal(node, runtime, fault)))
            if isinstance(fault, Hang):
                break  # The build has no time for another.
    nodes: list[RefusedNode] = list(refused.values())
    if nodes or error is None:
        return NodesRefused(nodes)
    return invalid("unsupported_ops", "files", f"{runtime} does not load the converted model: {_gist(error)}")


def _alone(node: onnx.NodeProto, typed: Rewriter, model: Model) -> Model | None:
    inputs, weights = {}, {}
    for name in reads(node):
        value = typed.values.get(name)
        if value and value.value is not None and value.value.size <= MAX_SMALL_WEIGHT:
            weights[name] = value.value
        elif value and value.dtype not in (None, "sequence", "optional", "map"):
            inputs[name] = TensorType(value.dtype, value.shape)
        elif is_standard(node):
            return None
        else:
            inputs[name] = TensorType("float32")
    return Model(inputs, [node], list(filter(None, node.output)), weights, {node.domain: 1} | model.opsets)


def _kind_of(alone: Model) -> bytes:
    (node,) = alone.nodes
    operands = [alone.inputs.get(name) or repr(alone.weights.get(name)) for name in node.input]
    attrs = b"".join(each.SerializeToString() for each in node.attribute)
    return repr((node.domain, node.op_type, operands, len(node.output))).encode() + attrs


def _load_error(alone: Model, load: Load, scratch: Path) -> RuntimeError | None:
    try:
        load(save_apart(alone, scratch / "alone"))
    except RuntimeError as error:
        return error
    return None


def _refusal(node: onnx.NodeProto, runtime: str, error: Exception) -> InputError:
    if not is_standard(node):
        return unsupported("this node type")
    return InputError("unsupported_ops", f"{runtime} does not load its {node.op_type}: {_gist(error)}")


def _gist(error: Exception) -> str:
    """Without our scratch file, and the places in the runtime's own source."""
    text = re.sub(r"Load model from \S+ failed:", "", str(error))
    lines = [line.strip(" -") for line in text.splitlines() if line.strip() and not line.endswith(":")]
    return "; ".join(line for line in lines if "src/" not in line or len(lines) == 1)[-400:]
