"""What can be said of a source of TVM code from its syntax alone."""

import ast
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from opforge.errors import invalid, nearest
from opforge.specs import imports_tvm
from ops.dsl.attrs import MAX_ITEMS, REQUIRED, Attr, is_plain, make_attr
from ops.dsl.refusals import Refusal, Text
from ops.dsl.source import Function, Source, mappings_of, parse
from ops.dsl.syntax import bound_names, read_tree
from ops.plugins import load_registry

LANGUAGE, REFERENCE = "tvm", "reference"
HUAWEI_PACKAGES = ("te", "topi")
SCRIPT_DECORATORS = ("prim_func", "ir_module", "function")
# The functions of Ascend's library that Huawei's samples call, and our ops that do their jobs.
ASCEND_CALLS = {
    "DeviceExp": "exp or caffe.exp",
    "DeviceLog": "log or caffe.log",
    "cc_device_ceil": "ceil",
    "cc_device_floor": "floor",
    "cc_device_mod": "mod",
    "cc_device_pow": "pow or caffe.power",
    "cc_device_round": "round",
    "cc_device_sqrt": "sqrt",
    "cc_device_truncatemod": "truncatemod",
}

Definition = ast.FunctionDef | ast.ClassDef


class TvmFunction(Function):
    """Python binds its arguments when it is called, so only what a node or a request gives is checked here."""

    def complete(self, attrs: Mapping[str, Any]) -> dict[str, Any]:
        for name in (name for name, value in attrs.items() if not is_plain(value)):
            raise invalid(
                "bad_attr", f"attrs.{name[:100]}", f"must be a number, a string, or up to {MAX_ITEMS} of them"
            )
        return {name: self.attrs[name].checked(value) if name in self.attrs else value for name, value in attrs.items()}


class TvmSource(Source):
    language = LANGUAGE

    def __init__(self, lines: Text, tree: ast.Module, entry: str | None) -> None:
        self.entry, self.names = entry, bound_names(tree) | {n.name for n in tree.body if isinstance(n, ast.ClassDef)}
        self.is_huawei = any(name.partition(".")[0] in HUAWEI_PACKAGES for name in _imported(tree))
        super().__init__(lines, tree)

    def _read(self, tree: ast.Module) -> tuple[tuple[Function, ...], Function]:
        nodes = (node for node in tree.body if isinstance(node, ast.FunctionDef) or _is_script(node))
        functions = tuple(map(self._described, nodes))
        by_name = {each.name: each for each in functions}
        if self.entry is None:
            candidates = [each for each in functions if each.name.rpartition("_")[2] != REFERENCE]
            if not candidates:
                raise Refusal('there is no function or TVMScript definition here; write one, or name it in "entry"')
            op = candidates[-1]
        elif self.entry in self.names:
            op = by_name.get(self.entry) or TvmFunction(self.entry, "", ("input...",), {}, (), tree.body[-1], self)
        else:
            known = ", ".join(nearest(self.entry, self.names) or by_name) or "a function's name"
            raise invalid("bad_request", "entry", f'the source has no "{self.entry[:100]}"; use {known}')
        if self.is_huawei:
            _refuse_ascend_calls(tree, op.name)
        return functions, op

    @property
    def runnable(self) -> str:
        """Its text with blank lines for each `@maps`, beside which TVMScript's parser fails."""
        decorators = (each for node in self.tree.body for each in getattr(node, "decorator_list", ()))
        blank = {n for x in decorators if _last_name(x) == "maps" for n in range(x.lineno, x.end_lineno + 1)}
        return "".join(f"{'' if number in blank else line}\n" for number, line in enumerate(self.lines.lines, 1))

    def reference_of(self, function: Function) -> str | None:
        """Where several functions map nodes, the plain name could be any one's."""
        mapped = [each for each in self.functions if each.mappings]
        is_only = mapped == [function] or (function is self.op and not (function.mappings and mapped[1:]))
        names = [f"{function.name}_{REFERENCE}", *[REFERENCE] * is_only]
        tops = (name for node in self.tree.body for name in _top_names(node))
        return next(iter(sorted(set(names).intersection(tops) - {function.name}, key=names.index)), None)

    def _described(self, node: Any) -> Function:
        is_maps = (each for each in node.decorator_list if _last_name(each) == "maps")
        mappings = tuple(pair for each in is_maps for pair in mappings_of(each))
        inputs, attrs = _script_signature(node) if _is_script(node) else _signature(node.args)
        return TvmFunction(node.name, ast.get_docstring(node) or "", inputs, attrs, mappings, node, self)


def _top_names(node: ast.stmt) -> set[str]:
    if isinstance(node, ast.ImportFrom):
        return {each.asname or each.name for each in node.names}
    return {node.name} if isinstance(node, Definition) else bound_names(node)


def _imported(tree: ast.Module) -> list[str]:
    modules = [node.module or "" for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    return modules + [each.name for node in ast.walk(tree) if isinstance(node, ast.Import) for each in node.names]


def _last_name(node: ast.expr | None) -> str:
    """Of `f`, `T.f` and `T.f(...)` alike."""
    called = node.func if isinstance(node, ast.Call) else node
    return str(getattr(called, "attr", getattr(called, "id", "")))


def _is_script(node: ast.stmt) -> bool:
    return isinstance(node, Definition) and any(_last_name(each) in SCRIPT_DECORATORS for each in node.decorator_list)


def _script_signature(node: Definition) -> tuple[tuple[str, ...], dict[str, Attr]]:
    """Its buffers are inputs and outputs alike. A scalar is an attr."""
    parameters = node.args.args if isinstance(node, ast.FunctionDef) else []
    scalars = (each.arg for each in parameters if re.fullmatch(r"(u?int|float)\d+|bool", _last_name(each.annotation)))
    return ("input...",), {name: Attr(name, Any) for name in scalars}


def _signature(arguments: ast.arguments) -> tuple[tuple[str, ...], dict[str, Attr]]:
    """A positional parameter is an attr if it has a default other than None."""
    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = [*[None] * (len(positional) - len(arguments.defaults)), *arguments.defaults]
    inputs, keywords = list[str](), list(zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True))
    for parameter, default in zip(positional, defaults, strict=True):
        if default is None or (isinstance(default, ast.Constant) and default.value is None):
            inputs.append(parameter.arg + "?" * bool(default))
        else:
            keywords.append((parameter, default))
    inputs += [f"{arguments.vararg.arg}..."] if arguments.vararg else []
    return tuple(inputs), {parameter.arg: _attr(parameter, default) for parameter, default in keywords}


def _attr(parameter: ast.arg, default: ast.expr | None) -> Attr:
    """Only an annotation gives it a type, as Python would take any value."""
    with suppress(ValueError, TypeError, Refusal):
        value = REQUIRED if default is None else ast.literal_eval(default)
        attr = make_attr(parameter, value)
        return attr if parameter.annotation or isinstance(value, float | bool) else Attr(attr.name, Any, attr.default)
    return Attr(parameter.arg, Any, None)


def _refuse_ascend_calls(tree: ast.Module, name: str) -> None:
    for node in (node for node in ast.walk(tree) if isinstance(node, ast.Call) and _last_name(node) == "call_extern"):
        texts = [
            each.value for each in ast.walk(tree) if isinstance(each, ast.Constant) and isinstance(each.value, str)
        ]
        ours = next((op for call, op in ASCEND_CALLS.items() if any(text.startswith(call) for text in texts)), None)
        ours = load_registry().definition(name).name if load_registry().knows(name) else ours
        fix = f'send "op": "{ours}" in place of this file' if ours else "see GET /ops for an op that does its job"
        fix = fix.replace(" or ", '" or "')
        raise Refusal(f"call_extern calls Ascend's own library, which no other CPU has; {fix}", node, "unsupported_ops")


@lru_cache(maxsize=64)
def parse_tvm(text: str, label: str = "source", entry: str | None = None) -> TvmSource:
    lines, tree = read_tree(text, label, is_real_python=True)
    try:
        return TvmSource(lines, tree, entry)
    except Refusal as refusal:
        raise lines.located(refusal) from None


def parse_file(text: str, label: str = "source", language: str | None = None, entry: str | None = None) -> Source:
    return parse_tvm(text, label, entry) if language or imports_tvm(text) else parse(text, label)
