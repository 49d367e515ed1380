"""Match a node's attrs, inputs and outputs with a function's."""

import ast
import keyword
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import onnx
from onnx import numpy_helper

from opforge.errors import InputError
from opforge.plugin import Format
from ops.dsl.source import Function
from workers.converters.caffe.caffemodel import Blobs
from workers.graph.origins import SourceNode

Item = TypeVar("Item")
# Where a node names its outputs and a function returns only one, it is this one.
MAIN_OUTPUTS = ("out", "output", "y")


def identifier(name: str) -> str:
    """What a function calls an attr or a port of this name."""
    spelled = re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII)
    return f"{spelled}_" if keyword.iskeyword(spelled) else spelled


def _squashed(name: str) -> str:
    return name.replace("_", "").lower()


def plain_attrs(node: SourceNode, kind: Format, wanted: Sequence[str] = ()) -> dict[str, Any]:
    """By the names that a function gives them. Those that need no honouring are left out, unless they are wanted."""

    def flat(fields: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for name, value in fields.items():
            if isinstance(value, Blobs) or (name in kind.ignores and identifier(prefix + name) not in wanted):
                continue
            if isinstance(value, dict) and not name.endswith("filler"):
                yield from flat(value, "" if name.endswith("_param") else f"{prefix}{name}_")
            elif not isinstance(value, dict):
                yield identifier(prefix + name), _plain(value)

    pairs = list(flat(node.attrs, ""))
    for name in (name for name, count in Counter(name for name, _ in pairs).items() if count > 1):
        raise InputError("bad_attr", f'it has two attributes that are both spelled "{name}" in Python; rename one')
    return dict(pairs)


def _plain(value: Any) -> Any:
    if isinstance(value, onnx.TensorProto):
        value = numpy_helper.to_array(value)
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def bound_attrs(function: Function, node: SourceNode, kind: Format) -> dict[str, Any]:
    attrs = plain_attrs(node, kind, list(function.attrs))
    if unknown := sorted(attrs.keys() - function.attrs.keys()):
        noun, them = ("attributes", "them") if unknown[1:] else ("attribute", "it")
        problem = f"{function.name} does not take the node's {noun} {', '.join(unknown[:8])}"
        fix = f'add {them} after a *, as in "def {function.name}(x, *, {unknown[0]})", even if the result needs none'
        raise InputError("bad_attr", f"{problem}; {fix}")
    if missing := [name for name, attr in function.attrs.items() if attr.required and name not in attrs]:
        raise InputError("bad_attr", f'it has no attribute "{missing[0]}"; give that a default in {function.name}')
    for name, value in attrs.items():
        # A prototxt does not show whether a field that is given once may repeat.
        if kind.name == "caffe" and not isinstance(value, list) and _wants_a_list(function, name, value):
            attrs[name] = [value]
    return function.complete(attrs)


def _wants_a_list(function: Function, name: str, value: Any) -> bool:
    def takes(given: Any) -> bool:
        try:
            function.attrs[name].checked(given)
        except InputError:
            return False
        return True

    return not takes(value) and takes([value])


def bound_inputs(function: Function, node: SourceNode, operands: Sequence[Item | None]) -> list[Item | None]:
    """In the function's order. Where a node names its inputs, its file has them in no meaningful order."""
    if len(set(node.input_labels)) > 1:
        operands = _by_label(function, node.input_labels, operands)
    present = list(operands)
    while present and present[-1] is None:
        present.pop()
    try:
        function.input_names(len(present))
    except InputError:
        problem = f"it has {len(present)} input{'s' * (len(present) != 1)}, with any weights"
        wanted = f"{function.name} takes ({', '.join(function.inputs)})"
        raise InputError("wrong_arity", f"{problem}, and {wanted}; give it a parameter for each") from None
    return present


def _by_label(function: Function, labels: Sequence[str], operands: Sequence[Item | None]) -> list[Item | None]:
    unused, ordered = dict(enumerate(numbered(labels))), list[Item | None]()
    for parameter in function.inputs:
        names = labels if parameter.endswith("...") else numbered(labels)
        places = [at for at in unused if _squashed(names[at]) == _squashed(parameter.rstrip("?."))]
        ordered += [operands[at] for at in places] or [None]
        unused = {at: name for at, name in unused.items() if at not in places}
    if unused:
        problem = f"its inputs are called {', '.join(numbered(labels))}, and {function.name} has no parameter"
        raise InputError("wrong_arity", f"{problem} {next(iter(unused.values()))}; name the parameters after them")
    return ordered


def numbered(labels: Sequence[str]) -> list[str]:
    """The members of a list share a label, and are told apart as `x`, `x_1`, `x_2`."""
    earlier = [labels[:at].count(label) for at, label in enumerate(labels)]
    return [identifier(f"{label}_{count}" if count else label) for label, count in zip(labels, earlier, strict=True)]


def bound_outputs(function: Function, node: SourceNode, results: Sequence[Item]) -> list[Item | None]:
    """In the node's order, with None for those that the function does not give."""
    labels = node.output_labels
    if not labels or (len(set(labels)) == 1 and len(labels) == len(results)):
        return list(results)
    names = list(map(_squashed, numbered(labels)))
    returned = _returned_names(function, len(results))
    if len(results) == 1 and set(returned).isdisjoint(names):
        returned = [name for name in MAIN_OUTPUTS if name in names][:1]
    if set(returned).isdisjoint(names):
        wanted = ", ".join(numbered(labels))
        problem = f"its outputs are called {wanted}, and its file has them in no meaningful order"
        advice = f'end {function.name} with variables of those names: "return {wanted}"'
        raise InputError("wrong_arity", f"{problem}; {advice}")
    by_name = dict(zip(returned, results, strict=True))
    return [by_name.get(name) for name in names]


def _returned_names(function: Function, count: int) -> list[str]:
    """The variables that the function returns, if all its `return` statements agree."""
    lists = set()
    for value in (node.value for node in ast.walk(function.node) if isinstance(node, ast.Return)):
        items = value.elts if isinstance(value, ast.Tuple | ast.List) else [value]
        lists.add(tuple(_squashed(item.id) if isinstance(item, ast.Name) else "" for item in items))
    names = lists.pop() if len(lists) == 1 else ()
    return list(names) if len(names) == count else []
