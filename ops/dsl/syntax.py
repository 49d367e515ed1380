"""Read a text into a syntax tree, and refuse what the language lacks, in code that would never run too."""

import ast
import re
import textwrap
import warnings
from collections.abc import Iterable, Iterator
from graphlib import CycleError, TopologicalSorter
from typing import Any

from ops.dsl.refusals import Refusal, Text

MAX_SOURCE_CHARACTERS = 2**16
MAX_NESTING = 150
MAX_INTEGER_BITS = 64
UNEVALUATED = {"annotation", "returns", "decorator_list"}

REFUSED: dict[tuple[type[ast.AST], ...], str] = {
    (ast.Import, ast.ImportFrom): "imports are not allowed; remove this one, as exp, sum, compute and the rest need "
    'none. For real Python that uses TVM, send "language": "tvm"',
    (ast.While,): "while is not allowed, as it may never end; use for with a range",
    (ast.ClassDef,): "classes are not allowed; use functions",
    (ast.Try, ast.TryStar): "try is not allowed; test with if",
    (ast.With, ast.AsyncWith): "with is not allowed; remove it",
    (ast.Global, ast.Nonlocal): "a function cannot set an outer name; return the value",
    (ast.Delete,): "del is not allowed; remove it",
    (ast.Match,): "match is not allowed; use if and elif",
    (ast.AsyncFunctionDef, ast.AsyncFor, ast.Await): "async is not allowed; use a plain def",
    (ast.Yield, ast.YieldFrom): "yield is not allowed; return a list",
    (ast.Dict, ast.DictComp): "dicts are not allowed; use tuples, or if and elif",
    (ast.SetComp,): "a set cannot be built this way; use a list",
}
_REFUSED = {kind: problem for kinds, problem in REFUSED.items() for kind in kinds}


def read_tree(source: str, label: str, is_real_python: bool = False) -> tuple[Text, ast.Module]:
    if len(source) > MAX_SOURCE_CHARACTERS:
        problem = f"it has {len(source)} characters, and the limit is {MAX_SOURCE_CHARACTERS}; pass tables as inputs"
        raise Text(label, ()).error(1, 1, problem)
    typed = re.sub(r"\r\n?", "\n", source.removeprefix("\ufeff"))
    if stray := re.search("[\0\ud800-\udfff]", typed):
        before = typed[: stray.start()].split("\n")
        raise Text(label, ()).error(len(before), len(before[-1]) + 1, "this is no text; save the source as UTF-8")
    lines = textwrap.dedent(typed).split("\n")
    margin = max((len(old) - len(new) for old, new in zip(typed.split("\n"), lines, strict=True) if new), default=0)
    text = Text(label, tuple(lines), margin)
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse("\n".join(lines))
        if not is_real_python:
            _check_nodes(tree)
            _check_recursion(tree)
    except SyntaxError as error:
        problem = f"this is not valid Python ({error.msg[:200]}); correct it here"
        raise text.error(error.lineno or 1, max(error.offset or 1, 1), problem) from None
    except (RecursionError, MemoryError):
        longest = max(range(len(lines)), key=lambda number: len(lines[number])) + 1
        raise text.error(longest, 1, "the source is nested too deeply; split it into several statements") from None
    except Refusal as refusal:
        raise text.located(refusal) from None
    return text, tree


def _check_nodes(tree: ast.Module) -> None:
    pending: list[tuple[ast.AST, int, bool]] = [(tree, 0, False)]
    while pending:
        node, depth, in_loop = pending.pop()
        if depth > MAX_NESTING and hasattr(node, "lineno"):
            raise Refusal(f"this is nested more than {MAX_NESTING} deep; split it into several statements", node)
        if problem := _problem_with(node):
            raise Refusal(problem, node)
        if isinstance(node, ast.Break | ast.Continue) and not in_loop:
            raise Refusal("this is outside any loop; use return", node)
        turn = set(node.body) if isinstance(node, ast.For) else set()
        in_loop = in_loop and not isinstance(node, ast.FunctionDef)
        children = reversed(list(ast.iter_child_nodes(node)))
        pending += ((child, depth + 1, in_loop or child in turn) for child in children)


def _problem_with(node: ast.AST) -> str | None:
    match node:
        case ast.Constant(value=int(value)) if value.bit_length() > MAX_INTEGER_BITS:
            return f"this integer has more than {MAX_INTEGER_BITS} bits; write it as a float"
        case ast.Constant(value=bytes() | complex()):
            return "bytes and complex numbers are not allowed; use a string or a float"
        case ast.Attribute(attr=name) if name.startswith("_"):
            return f'the attribute "{name[:100]}" is not allowed; use one such as shape, ndim or dtype'
        case ast.Attribute(ctx=ast.Store()):
            return "an attribute cannot be set; give the value a name of its own"
        case ast.arguments(kwarg=ast.arg() as rest):
            raise Refusal(f"**{rest.arg[:100]} is not allowed; name each attr after a *", rest)
        case ast.FunctionDef(args=taken) | ast.Lambda(args=taken) if _deduplicator(
            each.arg for each in ast.iter_child_nodes(taken) if isinstance(each, ast.arg)
        ):
            return "two parameters have one name; rename one"
        case ast.Call(keywords=keywords) if _deduplicator(each.arg for each in keywords):
            return "an argument is given twice; give it once"
        case ast.NamedExpr():
            return ":= is not allowed; assign on a line of its own, or in a helper function"
        case ast.keyword(arg=None):
            return "** is not allowed in a call; name each argument"
    return _REFUSED.get(type(node))


def _deduplicator(names: Iterable[str | None]) -> bool:
    return len(listed := list(names)) > len(set(listed))


def unbound_names(tree: ast.Module) -> Iterator[ast.Name]:
    """Those that the source reads and nowhere defines. Annotations and decorators are never evaluated."""
    own = bound_names(tree)
    pending: list[Any] = [tree]
    while pending:
        if isinstance(node := pending.pop(), ast.Name) and node.id not in own:
            yield node
        elif isinstance(node, ast.AST):
            pending += reversed([value for name, value in ast.iter_fields(node) if name not in UNEVALUATED])
        elif isinstance(node, list):
            pending += reversed(node)


def bound_names(tree: ast.AST) -> set[str]:
    """The variables, parameters and functions anywhere inside a tree."""
    stored = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    functions = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and node is not tree}
    return stored | functions | {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}


def _check_recursion(tree: ast.Module) -> None:
    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
    uses = {name: _functions_called(node, functions) for name, node in functions.items()}
    try:
        TopologicalSorter(uses).prepare()
    except CycleError as cycle:
        callee, caller = cycle.args[1][:2]
        problem = f'recursion is not allowed, and "{callee[:100]}" comes to call itself; use for with a range'
        raise Refusal(problem, uses[caller][callee]) from None


def _functions_called(function: ast.FunctionDef, functions: dict[str, ast.FunctionDef]) -> dict[str, ast.Name]:
    own = bound_names(function)
    called = (node.func for node in ast.walk(function) if isinstance(node, ast.Call))
    names = (name for name in called if isinstance(name, ast.Name))
    return {name.id: name for name in names if name.id in functions and name.id not in own}
