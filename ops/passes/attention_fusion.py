"""Make one call of each attention that is spelled out, and find the keys that its mask hides."""

import math
from collections.abc import Callable, Hashable, Sequence
from itertools import takewhile

import numpy as np

from opforge.graph import Call, Graph, Tensor
from opforge.plugin import Registry
from ops.ir.dimensions import Dim, typical
from ops.library.attention import ATTENTION, HIDING_GAP, VISIBLE_KEYS
from ops.library.views import BROADCAST, RESHAPE
from ops.passes.attention_patterns import MAX_SCALE, Factor, Match, Patterns, Step, group_size, operands, scale_of
from ops.passes.graph_editor import GraphEditor

SWAPPED_HEADS = [0, 2, 1, 3]


def with_fused_attention(graph: Graph, registry: Registry, suits: Callable[..., bool]) -> Graph:
    """`suits` takes the sizes of a key and of a value."""
    g = _Fuser(graph, registry)
    for call in graph.calls:
        g.node, match = call.name, g.patterns.match(call)
        if match and suits(
            operands(match.scores)[0].shape[-2 if match.scores.attrs["adj_x"] else -1], call.outputs[0].shape[-1]
        ):
            g.keep(call, g.attention(call, match))
        else:
            g.keep(call, g.with_heads_side_by_side(call))
    return g.finished()


class _Fuser(GraphEditor):
    def __init__(self, graph: Graph, registry: Registry) -> None:
        super().__init__(graph, registry)
        self.patterns = Patterns(graph)
        # The op's own result for each product, and the bounds of each mask, which most layers share.
        self._results: dict[Tensor, Tensor] = {}
        self._bounds: dict[Hashable, tuple[Sequence[Tensor], bool]] = {}

    def reshaped(self, x: Tensor, *shape: Dim) -> Tensor:
        return self.call(RESHAPE, [x], {"shape": shape})[0]

    def attention(self, product: Call, match: Match) -> Tensor:
        *outer, queries, _ = match.scores.outputs[0].shape
        sequences, heads = math.prod(outer[:-1]), math.prod(outer[-1:])
        (q, k), v, attrs = operands(match.scores), operands(product)[1], match.scores.attrs
        query = [each for each in self.patterns.factors(q, attrs["adj_x"]) if each.repeats == 1][-1]
        ways = (
            list(self.patterns.factors(k, not attrs["adj_y"])),
            list(self.patterns.factors(v, product.attrs["adj_y"], scales=False)),
        )
        # What broadcasts in a product is taken as it is there.
        spaces = outer, product.outputs[0].shape[:-2]
        is_whole = [math.prod(x.shape[:-2]) == math.prod(space) for x, space in zip((k, v), spaces, strict=True)]
        group = group_size(ways, heads) if all(is_whole) else 1
        key, value = ([x for x in each if x.repeats == group][-1] for each in ways)

        def by_head(factor: Factor, given: Tensor, space: Sequence[Dim]) -> Tensor:
            x = factor.tensor
            if factor.is_transposed:
                x = self.op("Transpose", x, perm=[*range(len(x.shape) - 2), len(x.shape) - 1, len(x.shape) - 2])
            if math.prod(given.shape[:-2]) == math.prod(space):
                return self.reshaped(x, sequences, heads // factor.repeats, *x.shape[-2:])
            x = self._in_space(self.reshaped(x, *given.shape[:-2], *x.shape[-2:]), space, sequences, heads)
            # Keys and values may have one head for all.
            own = heads if factor is query else math.prod(x.shape[-3:-2])
            return self.call(BROADCAST, [x], {"shape": (sequences, own, *x.shape[-2:])})[0]

        scale, steps = query.scale * key.scale, match.steps
        while (
            steps
            and steps[0].operands
            and (more := scale_of(steps[0].modifier.primitive, steps[0].modifier.position, steps[0].operands[0]))
        ):
            scale, steps = scale * more, steps[1:]
        steps, bounds = self._without_hidden_keys(steps, sequences, heads)
        others = [self._in_space(x, step.space[:-2], sequences, heads) for step in steps for x in step.operands]
        inputs = [
            by_head(query, q, outer),
            by_head(key, k, outer),
            by_head(value, v, spaces[1]),
            *bounds,
            None,
            *others,
        ]
        settings = {"scale": scale, "modifiers": tuple(step.modifier for step in steps), "on_empty": match.on_empty}
        (y,) = self.call(ATTENTION, inputs, settings)
        if not match.zeroed:
            self._results[product.outputs[0]] = y
        y = self.op(
            "Transpose", self.reshaped(y, sequences, queries, heads, product.outputs[0].shape[-1]), perm=SWAPPED_HEADS
        )
        for flags, holds, space in match.zeroed:
            sides = np.zeros((), "float32"), self.reshaped(y, *space[:-1], y.shape[-1])
            y = self.op("Where", flags, *sides[:: 1 if holds else -1])
        return self.reshaped(y, *product.outputs[0].shape)

    def with_heads_side_by_side(self, call: Call) -> Tensor | None:
        """The result of a reshape that joins the heads again, as the op gives them."""
        source = call.inputs[0] if call.definition.name == "onnx.Reshape" else None
        while source and (before := self.patterns.copied(source)) and before.shape == source.shape:
            source = before
        swap = source and self.patterns.made_by(source, "onnx.Transpose")
        if not swap or list(swap.attrs.get("perm") or ()) != SWAPPED_HEADS:
            return None
        heads: Tensor | None = operands(swap)[0]
        while heads and heads not in self._results:
            heads = self.patterns.copied(heads)
        if heads is None or self._results[heads].shape[0] != swap.outputs[0].shape[0]:
            return None
        return self.reshaped(self._results[heads], *call.outputs[0].shape)

    def _in_space(self, x: Tensor, outer: Sequence[Dim], sequences: Dim, heads: Dim) -> Tensor:
        """Its matrices, which broadcast to `outer`, in a shape that broadcasts to the sequences and the heads."""
        if len(x.shape) <= 2 or tuple(outer) == (sequences, heads):
            return x
        own = (1,) * (len(outer) + 2 - len(x.shape)) + x.shape
        if outer[-1] == heads and own[-3] == 1:
            outer, heads = (*outer[:-1], 1), 1
        if outer[-1] == heads and math.prod(own[:-3]) == 1:
            outer, sequences = (*own[:-3], heads), 1
        (x,) = self.call(BROADCAST, [x], {"shape": (*outer, *own[-2:])})
        return self.reshaped(x, sequences, heads, *own[-2:])

    def _masks(self, step: Step, space: Sequence[Dim]) -> bool:
        """Whether it only adds to a score or hides it, by operands that several heads share."""
        if step.space != space or any(
            2 * typical(x.size) > typical(math.prod(space)) and math.prod(space[:-2]) != 1 for x in step.operands
        ):
            return False
        if step.modifier.primitive == "where":
            return (self.patterns.uniform(step.operands[1]) or 0) < -HIDING_GAP
        return step.modifier.primitive == "add"

    def _without_hidden_keys(
        self, steps: list[Step], sequences: Dim, heads: Dim
    ) -> tuple[list[Step], list[Tensor | None]]:
        """The steps that are still needed, and the first and the end of the keys that each query sees."""
        masks = list(takewhile(lambda step: self._masks(step, steps[-1].space), reversed(steps)))[::-1]
        tensors, modifiers = [x for step in masks for x in step.operands], tuple(step.modifier for step in masks)
        are_moderate = all(map(_is_moderate, steps[: len(steps) - len(masks)]))
        if not (are_moderate and any(x.shape[-1:] == steps[-1].space[-1:] for x in tensors)):
            return steps, [None, None]
        if (key := (modifiers, *tensors)) not in self._bounds:
            if all(x.value is not None for x in tensors):
                *arrays, is_plain = _visible_keys(masks)
                self._bounds[key] = [Tensor.constant(self.node, each) for each in arrays], bool(is_plain)
            else:
                self._bounds[key] = self.call(VISIBLE_KEYS, tensors, {"modifiers": modifiers}, 2), False
        bounds, is_enough = self._bounds[key]
        rest = steps[: -len(masks)] if is_enough else steps
        return rest, [self._in_space(x, steps[-1].space[:-2], sequences, heads) for x in bounds]


def _is_moderate(step: Step) -> bool:
    """Whether it surely hides no key. If it hid all those that the masks leave, the others would count again."""
    values = (x.value for x in step.operands if x.dtype != "bool")
    is_quotient = step.modifier.primitive == "divide" and not scale_of(
        "divide", step.modifier.position, step.operands[0]
    )
    return not is_quotient and all(each is not None and np.abs(each).max() <= MAX_SCALE for each in values)


@np.errstate(all="ignore")
def _visible_keys(masks: Sequence[Step]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """As the op of that name, for constants. Last, whether the mask changes no score within those bounds."""
    mask: np.ndarray = np.zeros((), "float32")
    for step in masks:
        arguments = [np.asarray(x.value) for x in step.operands]
        arguments.insert(step.modifier.position, mask)
        mask = getattr(np, step.modifier.primitive)(*arguments)
    is_visible, places = ~(mask < mask.max(-1, keepdims=True) - np.float32(HIDING_GAP)), np.arange(mask.shape[-1])
    first, end = is_visible.argmax(-1, keepdims=True), len(places) - is_visible[..., ::-1].argmax(-1, keepdims=True)
    return first.astype("int32"), end.astype("int32"), ((mask == 0) | (places < first) | (places >= end)).all()
