"""A source's functions, and what can be said of them without shapes."""

from __future__ import annotations

import ast
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from typing import Any

from opforge.errors import invalid, nearest
from ops.dsl.attrs import REQUIRED, Attr, make_attr
from ops.dsl.defaults import constant_value
from ops.dsl.functions.names import named
from ops.dsl.refusals import Refusal, Text
from ops.dsl.syntax import bound_names, read_tree, unbound_names
from ops.plugins import load_registry

MAPS_FORM = 'write @maps("caffe", "Swish"), with the format and the node type'


@dataclass(frozen=True, eq=False)
class Function:
    """`inputs` have `?` after an optional one, and `...` after one that repeats. `mappings` are (format, node type)."""

    name: str
    doc: str
    inputs: tuple[str, ...]
    attrs: Mapping[str, Attr]
    mappings: tuple[tuple[str, str], ...]
    node: Any = field(repr=False)
    source: Source = field(repr=False)

    def complete(self, attrs: Mapping[str, Any]) -> dict[str, Any]:
        """The attrs, checked, with every default filled in."""
        for name in sorted(attrs.keys() - self.attrs.keys()):
            known = nearest(name, self.attrs) or list(self.attrs)
            fix = f"use {', '.join(known)}" if known else "it takes none"
            if {name, f"{name}?"} & set(self.inputs):
                fix = f'it is an input, as it is positional; put it after a *, as in "def f(x, *, {name})"'
            raise invalid("bad_attr", f"attrs.{name[:100]}", f"{self.name} has no such attr; {fix}")
        for name in (name for name, attr in self.attrs.items() if attr.required and name not in attrs):
            raise invalid("bad_attr", f"attrs.{name}", f"{self.name} needs this attr; add it")
        return {name: attr.checked(attrs[name]) if name in attrs else attr.default for name, attr in self.attrs.items()}

    def input_names(self, count: int) -> list[str]:
        """Of this many inputs, if the function takes that many."""
        fixed = [name.rstrip("?") for name in self.inputs if not name.endswith("...")]
        least = sum(not name.endswith(("?", "...")) for name in self.inputs)
        if count < least or (count > len(fixed) == len(self.inputs)):
            inputs = ", ".join(self.inputs)
            problem = f"{self.name} takes the inputs ({inputs}) but got {count}; give one entry for each"
            raise invalid("wrong_arity", "inputs", problem)
        return fixed[:count] + [f"{self.inputs[-1].rstrip('.')}{n}" for n in range(count - len(fixed))]

    def describe(self) -> dict[str, Any]:
        """As `GET /ops` describes a built-in op."""
        properties = {name: attr.schema() for name, attr in self.attrs.items()}
        required = [name for name, attr in self.attrs.items() if attr.required]
        schema = {"type": "object", "properties": properties, "required": required, "additionalProperties": False}
        return {"name": self.name, "summary": " ".join(self.doc.split()), "inputs": list(self.inputs), "attrs": schema}


class Source:
    """`text` has Unix line ends and no byte order mark, and `digest` is its SHA-256."""

    language: str | None = None

    def __init__(self, lines: Text, tree: ast.Module) -> None:
        self.lines, self.tree = lines, tree
        self.text = "\n".join(" " * lines.margin + line if line else "" for line in lines.lines).rstrip() + "\n"
        self.digest = hashlib.sha256(self.text.encode()).hexdigest()
        self.functions, self.op = self._read(tree)

    @cached_property
    def uses_onnx(self) -> bool:
        return any(isinstance(node, ast.Name) and node.id == "onnx" for node in ast.walk(self.tree))

    def _read(self, tree: ast.Module) -> tuple[tuple[Function, ...], Function]:
        for node in tree.body:
            is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
            if not (is_docstring or isinstance(node, ast.FunctionDef | ast.Assign | ast.AnnAssign)):
                raise Refusal("only functions and constants may stand outside a function; move or remove this", node)
        definitions = [node for node in tree.body if isinstance(node, ast.FunctionDef)]
        if not definitions:
            raise Refusal('there is no function here; write one, such as "def double(x): return 2 * x"')
        _check_names(tree)
        functions = tuple(self._function(node, node is definitions[-1]) for node in definitions)
        return functions, functions[-1]

    def _function(self, node: ast.FunctionDef, is_last: bool) -> Function:
        arguments, mappings = node.args, tuple(pair for each in node.decorator_list for pair in mappings_of(each))
        names = [each.arg for each in (*arguments.posonlyargs, *arguments.args)]
        inputs = [name + "?" * (at >= len(names) - len(arguments.defaults)) for at, name in enumerate(names)]
        inputs += [f"{arguments.vararg.arg}..."] if arguments.vararg else []
        # A helper's keywords may be anything, such as functions.
        keywords = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True) if is_last or mappings else ()
        attrs = {each.arg: make_attr(each, self._default(default)) for each, default in keywords}
        return Function(node.name, ast.get_docstring(node) or "", tuple(inputs), attrs, mappings, node, self)

    def _default(self, node: ast.expr | None) -> Any:
        if node is None:
            return REQUIRED
        try:
            return ast.literal_eval(node)
        except (ValueError, TypeError):
            return constant_value(self.tree, node)


def _check_names(tree: ast.Module) -> None:
    """So that a misspelt name is refused when a source is saved, and in a branch that these attrs do not take."""
    known: set[str] = set()
    for node in (node for node in unbound_names(tree) if node.id not in known):
        try:
            named(load_registry(), node.id, partial(bound_names, tree))
            known.add(node.id)
        except Refusal as refusal:
            raise Refusal(refusal.problem, node) from None


def mappings_of(decorator: ast.expr) -> list[tuple[str, str]]:
    match decorator:
        case ast.Call(func=ast.Name(id="maps"), args=[_, _, *_] as arguments, keywords=[]):
            words = [each.value for each in arguments if isinstance(each, ast.Constant) and isinstance(each.value, str)]
            if len(words) == len(arguments):
                return [(words[0], node_type) for node_type in words[1:]]
    raise Refusal(f"the only decorator is maps; {MAPS_FORM}", decorator)


@lru_cache(maxsize=64)
def parse(text: str, label: str = "source") -> Source:
    """Errors start with the label: the request's field, or a file's name."""
    lines, tree = read_tree(text, label)
    try:
        return Source(lines, tree)
    except Refusal as refusal:
        raise lines.located(refusal) from None
