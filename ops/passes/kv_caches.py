"""State that only gains rows grows in place, in a buffer that has room for all of them."""

from collections import Counter
from collections.abc import Mapping

from opforge.graph import Call, Graph, Tensor
from opforge.plugin import Registry
from ops.ir.dimensions import most
from ops.library.attention import APPEND, CACHE_UPDATE
from ops.library.views import LEADING_PART
from ops.passes.graph_editor import GraphEditor


def with_caches_in_place(graph: Graph, registry: Registry, caches: Mapping[int, tuple[Tensor, int]]) -> Graph:
    """`caches` has, by an output's position, the input that it is fed back to and the axis that grows.

    Where that succeeds the output is another tensor, which must be given the same memory in every run.
    """
    producers = {tensor: call for call in graph.calls for tensor in call.outputs}
    readers = Counter([*graph.results, *(tensor for call in graph.calls for tensor in call.inputs)])
    updates = dict[Call, int]()
    for position, (past, axis) in caches.items():
        call = producers.get(graph.outputs[position])
        while call and call.definition.name == "onnx.Identity" and call.inputs[0]:
            call = producers.get(call.inputs[0])
        if call and call.inputs[:1] == (past,) and readers[past] == 1 and _appends(call, axis):
            updates[call] = position

    g, outputs = GraphEditor(graph, registry), list(graph.outputs)
    for call in graph.calls:
        if call not in updates:
            g.keep(call)
            continue
        g.node, axis = call.name, caches[updates[call]][1]
        rows = {"axis": axis, "length": call.outputs[0].shape[axis]}
        (cache,) = g.call(APPEND, (*call.inputs, None)[1:3], rows | {"capacity": most(rows["length"])})
        g.keep(call, g.call(LEADING_PART, [cache], rows)[0])
        outputs[updates[call]] = cache
    return g.finished(outputs)


def _appends(call: Call, axis: int) -> bool:
    is_join = call.definition.name == "caffe.concat" and len(call.inputs) == 2
    if (
        not (is_join or call.definition is CACHE_UPDATE)
        or call.attrs["axis"] % len(shape := call.outputs[0].shape) != axis
    ):
        return False
    past, new = (x.shape for x in call.inputs[:2] if x)
    return shape == (*new[:axis], past[axis] + new[axis], *new[axis + 1 :])
