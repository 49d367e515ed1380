"""The limit on a model's nodes."""

from opforge.errors import InputError
from opforge.specs import Limits


def check_node_count(count: int, limits: Limits, when: str = "in its file") -> None:
    if count > limits.max_nodes:
        problem = f"the model has over {limits.max_nodes} nodes {when}"
        advice = "send a smaller one, or raise OPFORGE_MAX_NODES"
        raise InputError("too_large", f"{problem}; {advice}")
