"""An attr's default that is no literal, such as `1 / 6` or a constant of the source."""

import ast
from typing import Any

from opforge.plugin import Registry
from opforge.specs import Limits
from ops.dsl.builder import MAX_STEPS, Builder
from ops.dsl.refusals import Refusal
from ops.dsl.scopes import Scope
from ops.dsl.statements import Interpreter
from ops.opsets import DEFAULT_OPSET

# A cache hit pays for these.
STEPS_FOR_A_DEFAULT = 1000


def constant_value(tree: ast.Module, node: ast.expr) -> Any:
    """Of an expression that may name the source's constants."""
    builder, scope = Builder(Registry(), Limits(), (), DEFAULT_OPSET), Scope()
    builder.spend(MAX_STEPS - STEPS_FOR_A_DEFAULT)
    interpreter, wanted, needed = Interpreter(builder), _names(node), list[ast.stmt]()
    for statement in reversed(tree.body):
        is_earlier = isinstance(statement, ast.Assign | ast.AnnAssign) and statement.lineno < node.lineno
        if is_earlier and wanted & _names(statement):
            wanted |= _names(statement)
            needed.insert(0, statement)
    if "onnx" in wanted:
        raise Refusal("an attr's default cannot call an op; write its value", node)
    interpreter.block(needed, scope)
    return interpreter.value(node, scope)


def _names(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
