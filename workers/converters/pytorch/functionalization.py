"""Rewrite a graph so that no node writes to a tensor.

An in-place operator becomes its plain form, and the result is scattered back through each view to the tensor that owns
the storage. Another view of that storage is taken again when it is next read.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import numpy as np

from workers.converters.common.source import SourceModel
from workers.converters.pytorch.operators import OPERATORS, AtenNode, if_unchanged, unless_strides_forbid
from workers.converters.pytorch.program import Argument, Graph, Meta, Node, Ref, map_refs, refs_in
from workers.converters.pytorch.symbols import Expression
from workers.graph.origins import SourceNode

# The position of the graph among their arguments. Autocast's dtypes are stated on each tensor inside.
INLINED = {"higher_order.wrap_with_autocast": 4, "higher_order.wrap_with_set_grad_enabled": 1}
ASSERTIONS = ("aten._assert", "aten.sym_constrain_range", "aten._functional_assert", "aten._print", "profiler.")
# Where dropping the underscore does not give the plain form.
PLAIN_FORMS = {
    "aten.pow_.Scalar": "aten.pow.Tensor_Scalar",
    "aten.pow_.Tensor": "aten.pow.Tensor_Tensor",
    "aten.floor_divide_.Tensor": "aten.floor_divide",
    "aten.transpose_": "aten.transpose.int",
}
# The views whose inverse is one operator on the base, the view, and the view's own arguments.
SCATTERS = {"aten.slice.Tensor": "aten.slice_scatter", "aten.select.int": "aten.select_scatter"}
RESHAPES = {f"aten.{name}" for name in ("alias", "detach", "view", "unsqueeze", "squeeze.dim")}


@dataclass(eq=False)
class Tensor:
    """`name` has its values as they were after `version` writes to its storage."""

    name: str
    meta: Meta
    base: Tensor | None = None
    # For a view: the node that takes it, and its place among that node's outputs.
    view: AtenNode | None = field(default=None, repr=False)
    position: int = 0
    version: int = 0
    # For a result of an operator that we do not know, which may be a view: its type, and its operand.
    unknown_base: tuple[str, Tensor] | None = None

    @property
    def root(self) -> Tensor:
        tensor = self
        while tensor.base:
            tensor = tensor.base
        return tensor


Scope = dict[str, Tensor]


class Functionalizer:
    """The outermost graph's tensors keep their names. `mapped` has the node types that users' functions map."""

    def __init__(self, file: str, graph: Graph, mapped: Iterable[str] = ()) -> None:
        self.file, self.nodes, self.metas = file, list[SourceNode](), dict(graph.metas)
        self._graph, self._mapped, self._numbers = graph, set(mapped), count(1)
        self.scope = {
            ref.name: Tensor(ref.name, graph.metas.get(ref.name, Meta("object"))) for ref in refs_in(list(graph.inputs))
        }

    def run(self) -> None:
        self._run(self._graph, self.scope)

    def read(self, tensor: Tensor) -> str:
        """The name that has its values now."""
        if tensor.base and tensor.view and tensor.version != tensor.root.version:
            tensor.name, tensor.version = self._view_of(self.read(tensor.base), tensor), tensor.root.version
        return tensor.name

    def call(self, node_type: str, result: Meta, *values: Any, name: str = "", lack: str = "") -> str:
        name = name or self.fresh("written", result)
        return self._emit(Node(name, node_type, [Argument("", each) for each in values], [name]), lack).outputs[0]

    def fresh(self, name: str, meta: Meta) -> str:
        unique = name
        while unique in self.metas:
            unique = f"{name}.{next(self._numbers)}"
        self.metas[unique] = meta
        return unique

    def _run(self, graph: Graph, scope: Scope) -> None:
        used = {ref.name for node in graph.nodes for each in node.arguments for ref in refs_in(each.value)}
        used.update(ref.name for ref in refs_in(list(graph.outputs)))
        for node in (node for node in graph.nodes if not node.type.startswith(ASSERTIONS)):
            names = [self.fresh(x, graph.metas[x]) if x and graph is not self._graph else x for x in node.outputs]
            renamed = replace(node, outputs=names, name=node.name if graph is self._graph else next(iter(names), ""))
            if node.type in INLINED:
                results = self._inline(renamed, scope)
            else:
                results = self._node(renamed, scope, is_used=not used.isdisjoint(node.outputs))
            scope.update(zip(node.outputs, results, strict=True))

    def _inline(self, node: Node, scope: Scope) -> list[Any]:
        graph, *operands = (each.value for each in node.arguments[INLINED[node.type] :])
        pairs = zip(graph.inputs, operands, strict=True)
        inner = {port.name: scope[x.name] for port, x in pairs if isinstance(port, Ref)}
        self._run(graph, inner)
        return [
            self._node(Node(name, "aten.alias", [Argument("self", output)], [name]), inner)[0] if name else None
            for name, output in zip(node.outputs, graph.outputs, strict=False)
        ] + [None] * (len(node.outputs) - len(graph.outputs))

    def _node(self, node: Node, scope: Scope, is_used: bool = True) -> list[Any]:
        operands = [scope[ref.name] for each in node.arguments for ref in refs_in(each.value)]
        node, target = self._plain(node, operands)
        node = replace(node, arguments=[replace(each, value=self._value(each.value, scope)) for each in node.arguments])
        operator = OPERATORS.get(node.type)
        if node.type == "aten.as_strided":
            node, operands[0] = self._on_storage(node, operands[0])
        emitted = self._emit(node)
        results = [Tensor(name, self.metas[name]) if name else None for name in node.outputs]
        if target and not (operator and operator.view):
            self._write(target, node.outputs[0])
            return [target, *results[1:]]
        if operator and operator.view:
            is_list = isinstance(node.arguments[_first_operand(node.arguments)].value, list)
            for position, result in enumerate(results):
                base = operands[position if is_list else 0]
                if result and operator.view(node, base.meta, result.meta):
                    result.base, result.view, result.position, result.version = (
                        base,
                        emitted,
                        position,
                        base.root.version,
                    )
        elif not operator and not is_used and not _is_pure(node, self._mapped):
            # It is there for its writes, and the file does not say which they are.
            for tensor in (each for each in operands if not each.meta.is_number):
                self._spoil(tensor, f"{node.type}, which may write to its operands in place,")
        elif not operator and operands and node.type.startswith("aten.") and node.type not in self._mapped:
            for result in filter(None, results):
                result.unknown_base = node.type, operands[0]
        return results

    def _value(self, value: Any, scope: Scope) -> Any:
        if isinstance(value, Graph):
            return _functional_graph(self.file, value, self._mapped)
        return map_refs(value, lambda ref: Ref(self.read(scope[ref.name])))

    def _plain(self, node: Node, operands: Sequence[Tensor]) -> tuple[Node, Tensor | None]:
        """The node without its write, and the tensor that it writes. One with no plain form is left to be refused."""
        namespace, name, overload = [*node.type.split("."), "", ""][:3]
        if namespace != "aten" or not node.outputs:
            return node, None
        if isinstance(node.value_of("out"), Ref):
            forms = [f"aten.{name}", f"aten.{name}.Tensor"] * (overload == "out")
            plain = next((each for each in forms if each in OPERATORS), node.type)
            return replace(node, type=plain, arguments=[x for x in node.arguments if x.name != "out"]), operands[-1]
        if name.startswith("__i") and name.endswith("__"):
            plain = node.type.replace("__i", "__")
        elif name.endswith("_") and not name.endswith("__"):
            plain = PLAIN_FORMS.get(node.type, node.type.replace(name, name[:-1], 1))
        else:
            return node, None
        return replace(node, type=plain if plain in OPERATORS or plain in self._mapped else node.type), operands[0]

    def _spoil(self, tensor: Tensor, lack: str) -> None:
        """Whatever reads its storage from here on is refused."""
        self._write(tensor, self.call("aten.alias", tensor.meta, Ref(self.read(tensor)), lack=lack))

    def _write(self, tensor: Tensor, name: str) -> None:
        version = tensor.root.version + 1
        while base := tensor.base:
            tensor, name = base, self._scattered(tensor, base, Ref(name))
        tensor.name, tensor.version = name, version
        if tensor.unknown_base:
            node_type, operand = tensor.unknown_base
            self._spoil(operand, f"a write to the result of {node_type}, which may be a view,")

    def _scattered(self, tensor: Tensor, base: Tensor, values: Ref) -> str:
        """The base, with these values where the view lies."""
        old, meta, view = Ref(self.read(base)), base.meta, tensor.view
        assert view
        if tensor.meta.dtype != meta.dtype or view.lack or "conj" in view.type:
            return self.call("aten.alias", meta, old, lack=view.lack or f"a write through {view.type}")
        if view.type in RESHAPES or OPERATORS[view.type].view in (if_unchanged, unless_strides_forbid):
            return self.call("aten.reshape_as", meta, values, old)
        if view.type in SCATTERS:
            name = self.fresh("written", meta)
            arguments = [Argument("self", old), Argument("src", values), *view.arguments[1:]]
            return self._emit(Node(name, SCATTERS[view.type], arguments, [name])).outputs[0]
        # Any other view, taken of the base's positions, says where each of its elements lies.
        size = Ref(self.call("aten.sym_numel", Meta("int64", is_number=True), old))
        flat = Ref(self.call("aten.arange", Meta("int64", (Expression(size.name),)), size))
        positions = self.call("aten.reshape_as", replace(meta, dtype="int64"), flat, old)
        return self.call("aten.put", meta, old, Ref(self._view_of(positions, tensor, "int64")), values)

    def _view_of(self, base: str, tensor: Tensor, dtype: str | None = None) -> str:
        """The same view of other values."""
        assert tensor.view
        arguments = list(tensor.view.arguments)
        first = arguments[place := _first_operand(arguments)]
        value: Any = Ref(base)
        if isinstance(first.value, list):
            value = [value if at == tensor.position else each for at, each in enumerate(first.value)]
        arguments[place] = replace(first, value=value)
        name = self.fresh(tensor.view.name, replace(tensor.meta, dtype=dtype or tensor.meta.dtype))
        outputs = [name if at == tensor.position else "" for at in range(len(tensor.view.outputs))]
        self._emit(Node(name, tensor.view.type, arguments, outputs), tensor.view.lack)
        return name

    def _on_storage(self, node: Node, x: Tensor) -> tuple[Node, Tensor]:
        """`as_strided` indexes the storage, so it is given the root's elements in their order in memory."""
        root, offset = x.root, node.value_of("storage_offset")
        order, offset = root.meta.layout.order, x.meta.offset if offset is None else offset
        ordered = Meta(root.meta.dtype, tuple(root.meta.sizes[axis] for axis in order))
        is_known = root.meta.layout.is_dense_in(order) and isinstance(offset, int | Ref) and root.meta.offset == 0
        lack = "" if is_known and x.meta.dtype == root.meta.dtype else "as_strided on a tensor with this layout"
        name = self.call("aten.permute", ordered, Ref(self.read(root)), order, lack=lack)
        view: Any = self.nodes[-1]
        sizes = [Argument(key, node.value_of(key)) for key in ("size", "stride")]
        arguments = [Argument("self", Ref(name)), *sizes, Argument("storage_offset", offset)]
        return replace(node, arguments=arguments), Tensor(name, ordered, root, view, version=root.version)

    def _emit(self, node: Node, lack: str = "") -> AtenNode:
        inputs, attrs = _inputs_and_attrs(node.arguments)
        numbers = frozenset(name for name in inputs if name in self.metas and self.metas[name].is_number)
        results = [self.metas[name] if name else None for name in node.outputs]
        known: Mapping[str, Any] = {"arguments": node.arguments, "results": results, "numbers": numbers, "lack": lack}
        self.nodes.append(emitted := AtenNode(node.name, node.type, inputs, list(node.outputs), attrs, **known))
        return emitted


def _first_operand(arguments: Sequence[Argument]) -> int:
    return next(at for at, each in enumerate(arguments) if any(refs_in(each.value)))


def _is_pure(node: Node, mapped: set[str]) -> bool:
    """ATen's operators take the tensors for their results by keyword."""
    may_have_outs = any(each.is_keyword and any(refs_in(each.value)) for each in node.arguments)
    is_built_in = node.type.startswith(("aten.", "_operator.", "torch.", "math.")) and not may_have_outs
    return bool(node.outputs) and (is_built_in or node.type in mapped)


def _inputs_and_attrs(arguments: Sequence[Argument]) -> tuple[list[str], dict[str, Any]]:
    """A None is an absent input if a tensor follows it, and is left out otherwise."""
    inputs, attrs = list[str](), {}
    for each in arguments:
        items = each.value if isinstance(each.value, list) and any(refs_in(each.value)) else [each.value]
        inputs += [ref.name for item in items for ref in ([Ref("")] if item is None else refs_in(item))]
        if not all(item is None or any(refs_in(item)) for item in items):
            attrs[each.name] = map_refs(each.value, lambda _: None)
    while inputs and not inputs[-1]:
        inputs.pop()
    return inputs, attrs


def _functional_graph(file: str, graph: Graph, mapped: set[str]) -> SourceModel:
    """A branch or a loop's body, which PyTorch lets write to none of its inputs."""
    inner = Functionalizer(file, graph, mapped)
    inner.run()
    inputs = [each.name if isinstance(each, Ref) else f"constant {at}" for at, each in enumerate(graph.inputs)]
    lack = "a subgraph that writes to its inputs" * any(inner.scope[x].root.version for x in inputs if x in inner.scope)
    outputs = []
    for each in graph.outputs:
        if isinstance(each, Ref):
            tensor = inner.scope[each.name]
            outputs.append(inner.call("aten.alias", tensor.meta, Ref(inner.read(tensor)), lack=lack))
        else:
            outputs.append(inner.call("aten.scalar_tensor", Meta(np.asarray(each).dtype.name), each, lack=lack))
    return SourceModel(file, inner.nodes, inputs, outputs)
