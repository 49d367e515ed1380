"""A bfloat16 op computes in float32, and rounds its results once.

The mappings give attributes, positions and a norm's float32 parameters their operand's dtype, so they must not see
bfloat16: it would round all of those.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

from opforge.plugin import FLOATS
from workers.graph.builder import GraphBuilder, Value


def in_float32(mapping: Callable[..., Any], operand_names: Sequence[str], promotes: bool) -> Callable[..., Any]:
    """The results have the op's `dtype`, or else that of its first float operand, or the widest if it `promotes`."""

    @wraps(mapping)
    def widened(g: GraphBuilder, /, *positional: Any, **keywords: Any) -> Any:
        operands = [*positional, *(keywords.get(name) for name in operand_names)]
        floats = [x.dtype for each in operands for x in _tensors(each) if x.dtype in FLOATS]
        if "bfloat16" not in floats:
            return mapping(g, *positional, **keywords)
        wide = {name: _cast(g, each, "bfloat16", "float32") for name, each in keywords.items()}
        results = mapping(g, *(_cast(g, each, "bfloat16", "float32") for each in positional), **wide)
        rounds = not keywords.get("dtype") and set(floats if promotes else floats[:1]) == {"bfloat16"}
        return _cast(g, results, "float32", "bfloat16") if rounds else results

    return widened


def _tensors(operand: Any) -> list[Value]:
    return [each for each in (operand if isinstance(operand, list | tuple) else [operand]) if isinstance(each, Value)]


def _cast(g: GraphBuilder, operand: Any, source: str, to: str) -> Any:
    if isinstance(operand, Value):
        return g.cast(operand, to) if operand.dtype == source else operand
    return [_cast(g, each, source, to) for each in operand] if _tensors(operand) else operand
