"""How each ONNX op carries sizes that the data decides. The modules of this package register the rules.

A rule takes its site, then the node's inputs by position and its attributes by keyword. It gives a result or a list.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import onnx

from opforge.errors import InputError
from opforge.graph import Tensor
from opforge.plugin import Function
from ops.ir.dimensions import Dim, most
from ops.plugins import load_registry
from workers.compiler.lowering.bounded.tensors import Bounded, Value, is_static
from workers.graph.folding import is_standard

if TYPE_CHECKING:
    from workers.compiler.lowering.nodes import Lowering

# A size that may reach this comes straight from an integer input.
UNBOUNDED = 2**30
# In place of an op type, for the rule of every op that has this trait.
ELEMENTWISE = "elementwise"
# These need no rule, since they hand their inputs on without a look at their shapes.
PASSING_ON = {"Loop", "Optional", "OptionalGetElement", "OptionalHasElement", "SequenceConstruct", "SequenceInsert"}


@dataclass(frozen=True)
class Site:
    """The node that a rule is asked to build."""

    g: Lowering
    node: onnx.NodeProto
    opset: int

    def run(self, *operands: Tensor | None) -> list[Tensor]:
        """The node itself, on static tensors."""
        return self.g.apply(self.node, operands, {}, self.opset)

    def numbers(self, operand: Any, role: str) -> list[Dim]:
        """The whole numbers of an input or an attribute; none if it is absent."""
        if not isinstance(operand, Value):
            return [] if operand is None else operand if isinstance(operand, list) else [operand]
        elements = self.g.numbers.elements(operand)
        if elements is None:
            raise _not_constant(role)
        return list(elements.flat)

    def constants(self, operand: Any, role: str) -> list[int]:
        numbers: list[Any] = self.numbers(operand, role)
        if not is_static(numbers):
            raise InputError("not_constant", f'"{role}" must be a constant in a native build; give it a value')
        return numbers


def require_bound(sizes: Iterable[Dim], role: str) -> None:
    if any(not isinstance(size, int) and most(size) >= UNBOUNDED for size in sizes):
        raise _not_constant(role)


def _not_constant(role: str) -> InputError:
    problem = "must be a constant or follow from shapes, as a native build needs its largest size; give it a value"
    return InputError("not_constant", f'"{role}" {problem}')


def no_shape_rule(what: str) -> InputError:
    problem = f"the data decides {what}, which a native build cannot carry through this op"
    return InputError("unsupported_ops", f'{problem}; cut the model before it, or use "to": "onnx"')


@dataclass(frozen=True)
class Rule:
    """It is used if an input is bounded, or one of those that are `deciding` sizes is no constant."""

    function: Callable[..., Any]
    deciding: tuple[int, ...]


RULES: dict[str, Rule] = {}


def shape_rule(*op_types: str, deciding: Iterable[int] = ()) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        RULES.update(dict.fromkeys(op_types, Rule(function, tuple(deciding))))
        return function

    return register


def rule_for(node: onnx.NodeProto, inputs: Sequence[Any]) -> Callable[..., Any] | None:
    """None where the node is built as usual."""
    kind = ELEMENTWISE if load_registry().is_elementwise(f"onnx.{node.op_type}") else node.op_type
    rule = RULES.get(kind) if is_standard(node) else None
    has_bounded = any(isinstance(each, Bounded) for each in inputs)
    if rule is None:
        if has_bounded and node.op_type not in PASSING_ON:
            raise no_shape_rule("the size of an input")
        return None
    deciding = (each for position, each in enumerate(inputs) if position in rule.deciding)
    return rule.function if has_bounded or any(each and each.value is None for each in deciding) else None
