"""The errors of a conversion."""

import json
import re
from collections.abc import Iterable, Sequence

from onnx.shape_inference import InferenceError
from pydantic import Field

from opforge.errors import InputError, invalid
from opforge.manifest import RefusedNode

MAX_NODES_IN_MESSAGE = 5
MAX_NAMES_IN_MESSAGE = 5
NOT_SUPPORTED = " is not supported"


def bad_file(name: str, problem: str, code: str = "bad_model") -> InputError:
    """`problem` goes on from the file's name, and ends with what to do."""
    return invalid(code, "files", f'"{name}" {problem}', file=name)


def damaged(name: str, problem: str) -> InputError:
    """Only for a file that its own runtime cannot load either."""
    return bad_file(name, f"{problem}; export the model again, and check that it uploads whole")


def not_understood(name: str, runtime: str, error: Exception) -> InputError:
    """For a file that parses, and then departs from every form that we know."""
    problem = f"has a part that we cannot read ({_gist(error)}). If {runtime} loads it, that form{NOT_SUPPORTED}"
    return bad_file(name, f"{problem}, so export it to ONNX; if not, it is damaged, so export it again")


class NotConstant(InputError):
    """`operands` are the tensors that a node needed the values of, or those that they are computed from."""

    def __init__(self, problem: str, operands: Iterable[str]) -> None:
        super().__init__("not_constant", problem)
        self.operands = list(operands)


class Refusal(RefusedNode):
    """With what tells a root cause from a knock-on."""

    # We lack its type or an attribute, which no other node can be the cause of.
    is_intrinsic: bool = Field(False, exclude=True)
    operands: list[str] = Field([], exclude=True)


class NodesRefused(InputError):
    """Every node that does not convert."""

    def __init__(self, nodes: Sequence[RefusedNode]) -> None:
        self.nodes = list(nodes)
        firsts = list({(node.type, node.reason): node for node in reversed(nodes)}.values())[::-1]
        causes = "; ".join(f'"{node.name}" ({node.type}): {node.reason}' for node in firsts[:MAX_NODES_IN_MESSAGE])
        if len(nodes) > min(len(firsts), MAX_NODES_IN_MESSAGE):
            causes += f"; details.nodes has all {len(nodes)}"
        subject = f"{len(nodes)} node{'s' * (len(nodes) > 1)} cannot be converted"
        if outputs := list(dict.fromkeys(name for node in nodes for name in node.outputs or ())):
            subject += f", which blocks the output{'s' * (len(outputs) > 1)} {listed(outputs)}"
        message = f"files: {subject}: {causes}"
        codes = {node.code for node in nodes}
        code = codes.pop() if len(codes) == 1 else "unsupported_ops"
        if code == "unsupported_ops":
            message += '. GET /formats lists the node types that can, and "inputs" and "outputs" cut a model'
        super().__init__(code, message, {"field": "files", "nodes": [n.model_dump(exclude_none=True) for n in nodes]})


def refused_node(name: str, node_type: str, error: Exception) -> Refusal:
    cause = error if isinstance(error, InputError) else _as_input_error(error)
    is_lack = cause.code == "unsupported_opset" or cause.message.endswith(NOT_SUPPORTED)
    return Refusal(
        name=name,
        type=node_type,
        code=cause.code,
        reason=cause.message.strip()[:500],
        is_intrinsic=cause is error and is_lack,
        operands=cause.operands if isinstance(cause, NotConstant) else [],
    )


def _as_input_error(error: Exception) -> InputError:
    """What ONNX, NumPy or TVM raised on a node. Its own runtime may well run it, so the file is not blamed."""
    if dtype := re.search(r"has unsupported type: (?:tensor\()?(\w+)", str(error)):
        problem = f"this node type{NOT_SUPPORTED} on {dtype[1]}, which its op in ONNX does not take"
        return InputError("unsupported_ops", f"{problem}; export the model with another dtype there, such as float32")
    if isinstance(error, InferenceError) and str(error).startswith("[ShapeInferenceError]"):
        problem = f"by ONNX's rules, its operands and attributes do not fit together ({_gist(error)})"
        return InputError("bad_shape", f"{problem}; check the inputs' shapes")
    return InputError("unsupported_ops", f"this form of it{NOT_SUPPORTED} ({_gist(error)})")


def _gist(error: Exception) -> str:
    text = " ".join(re.sub(r"\[\w+InferenceError\]", "", str(error)).split())[:300]
    return text if isinstance(error, InferenceError) else f"{type(error).__name__}: {text}".removesuffix(": ")


def without_advice(reason: str) -> str:
    """The first half of "problem; give ...", for a caller that knows better what to give."""
    return re.sub(r"; (give|set) [^;]*$", "", reason)


def listed(names: Sequence[str]) -> str:
    shown = ", ".join(json.dumps(name, ensure_ascii=False) for name in names[:MAX_NAMES_IN_MESSAGE])
    return shown + (f" and {len(names) - MAX_NAMES_IN_MESSAGE} more" if len(names) > MAX_NAMES_IN_MESSAGE else "")
