"""The errors of a conversion."""

from collections.abc import Sequence

from opforge.errors import InputError, invalid
from opforge.manifest import RefusedNode

MAX_NODES_IN_MESSAGE = 5


def bad_file(name: str, problem: str, code: str = "bad_model") -> InputError:
    """`problem` goes on from the file's name, and ends with what to do."""
    return invalid(code, "files", f'"{name}" {problem}', file=name)


def damaged(name: str, problem: str) -> InputError:
    return bad_file(name, f"{problem}; export the model again, and check that it uploads whole")


class NodesRefused(InputError):
    """Every node that does not convert."""

    def __init__(self, nodes: Sequence[RefusedNode]) -> None:
        self.nodes = list(nodes)
        firsts = list({(node.type, node.reason): node for node in reversed(nodes)}.values())[::-1]
        listed = "; ".join(f'"{node.name}" ({node.type}): {node.reason}' for node in firsts[:MAX_NODES_IN_MESSAGE])
        if len(nodes) > min(len(firsts), MAX_NODES_IN_MESSAGE):
            listed += f"; details.nodes has all {len(nodes)}"
        message = f"files: {len(nodes)} node{'s' * (len(nodes) > 1)} cannot be converted: {listed}"
        codes = {node.code for node in nodes}
        code = codes.pop() if len(codes) == 1 else "unsupported_ops"
        if code == "unsupported_ops":
            message += '. GET /formats lists the node types that can, and "inputs" and "outputs" cut a model'
        super().__init__(
            code, message, {"field": "files", "nodes": [node.model_dump(exclude={"blocks"}) for node in nodes]}
        )


def refused_node(name: str, node_type: str, error: Exception) -> RefusedNode:
    code = error.code if isinstance(error, InputError) else "bad_model"
    reason = str(error).strip() if isinstance(error, InputError) else f"it is malformed ({error!r})"
    return RefusedNode(name=name, type=node_type, code=code, reason=reason[:500])
