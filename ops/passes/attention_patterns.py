"""Find attention that is spelled out: a product, steps on each score, a softmax of the rows, and another product."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
from onnx import numpy_helper

from opforge.graph import Call, Graph, Tensor
from ops.ir.dimensions import Dim, exact_quotient
from ops.library.attention import Modifier, OnEmpty
from ops.library.onnx.reductions import softmax_axes

PRIMITIVES = {f"onnx.{name}": name.lower() for name in ("Add", "Tanh", "Where")}
PRIMITIVES |= {"onnx.Div": "divide", "onnx.Mul": "multiply"}
PRIMITIVES |= {name: name for name in ("maximum", "minimum", "subtract")}
COPIES = ("onnx.Cast", "onnx.CastLike", "onnx.Dropout", "onnx.Expand", "onnx.Identity")
RESHAPES = ("onnx.Flatten", "onnx.Reshape", "onnx.Squeeze", "onnx.Unsqueeze")
MAX_STEPS = 12
# Beyond these, a factor would over- or underflow elsewhere than the model has it do.
MAX_SCALE = 2.0**20


@dataclass(frozen=True)
class Step:
    """The `operands` broadcast to `space`, which is the shape that the scores have at that point."""

    modifier: Modifier
    operands: Sequence[Tensor]
    space: tuple[Dim, ...]


@dataclass(frozen=True)
class Factor:
    """An operand of a product is `scale` times the matrices of `tensor`, each `repeats` times in a row."""

    tensor: Tensor
    is_transposed: bool
    scale: float = 1
    repeats: int = 1


@dataclass
class Match:
    scores: Call
    steps: list[Step] = field(default_factory=list)
    on_empty: OnEmpty = "nan"
    # Flags of rows that give zeros, each with the value that says so and the shape that it broadcasts to.
    zeroed: list[tuple[Tensor, bool, tuple[Dim, ...]]] = field(default_factory=list)


def operands(call: Call) -> list[Tensor]:
    return list(filter(None, call.inputs))


def scale_of(name: str, position: int, other: Tensor) -> float | None:
    """The factor, if this primitive only scales its argument at that position."""
    if other.value is None or other.size != 1 or not 1 / MAX_SCALE <= abs(number := other.value.item()) <= MAX_SCALE:
        return None
    return number if name == "multiply" else 1 / number if (name, position) == ("divide", 0) else None


class Patterns:
    def __init__(self, graph: Graph) -> None:
        self.producers = {tensor: call for call in graph.calls for tensor in call.outputs}
        self.readers = defaultdict[Tensor, list[Call | None]](list)
        for call in graph.calls:
            for tensor in dict.fromkeys(operands(call)):
                self.readers[tensor].append(call)
        for tensor in graph.results:
            self.readers[tensor].append(None)

    def made_by(self, x: Tensor, *names: str) -> Call | None:
        call = self.producers.get(x)
        return call if call and call.definition.name in names and call.outputs[0] is x else None

    def copied(self, x: Tensor) -> Tensor | None:
        """The tensor that has the same matrices in the same order, if one is moved into this."""
        call = self.made_by(x, *COPIES, *RESHAPES)
        source = call.inputs[0] if call else None
        is_same = source and (source.dtype, source.size, source.shape[-2:]) == (x.dtype, x.size, x.shape[-2:])
        return source if is_same else None

    def match(self, product: Call) -> Match | None:
        """The attention that ends in this call, if nothing else needs its scores or its weights."""
        if not _is_product(product) or product.attrs["adj_x"]:
            return None
        own, (x, values) = {product}, operands(product)
        if x is values or x.shape[:-1] != product.outputs[0].shape[:-1]:
            return None
        match, tested = Match(product), None
        while not (softmax := self._softmax(x)):
            own.add(self.producers.get(x, product))
            if source := self.copied(x):
                x = source
            elif zeroing := self._zeroing(x):
                (flags, holds, x), space = zeroing, x.shape
                if (test := self.made_by(flags, "onnx.IsNaN")) and test.inputs[0] is x and holds:
                    match.on_empty, own = "no_nan", own | {test}
                elif flags.shape[-1:] not in ((), (1,)):
                    return None
                elif tested is None and (tested := self._emptiness_test(flags, holds)):
                    match.on_empty, own = "zero" if match.on_empty == "nan" else "no_nan", own | set(tested)
                else:
                    match.zeroed.append((flags, holds, space))
            else:
                return None
        if tested and tested[-1].inputs[0] is not softmax.inputs[0]:
            return None
        chain = self._back_to_product(operands(softmax)[0], MAX_STEPS)
        if chain is None:
            return None
        match.scores, own = chain[0], own | {softmax, *chain}
        for before, call in pairwise(chain):
            if name := PRIMITIVES.get(call.definition.name):
                others = [each for each in operands(call) if each is not before.outputs[0]]
                modifier = Modifier(name, call.inputs.index(before.outputs[0]), len(others))
                match.steps.append(Step(modifier, others, call.outputs[0].shape))
        is_private = all(own.issuperset(self.readers[y]) for call in own - {product} for y in call.outputs)
        return match if is_private and not any(self.producers.get(y) in own for y in _sides(match)) else None

    def _softmax(self, x: Tensor) -> Call | None:
        call, rank = self.made_by(x, "onnx.Softmax"), len(x.shape)
        return call if call and softmax_axes(rank, **call.attrs) == [rank - 1] else None

    def _back_to_product(self, x: Tensor, steps: int) -> list[Call] | None:
        """The calls from a product to this tensor."""
        call = self.producers.get(x)
        if call is None or x.dtype != "float32" or not steps:
            return None
        if _is_product(call):
            return [call]
        inputs = operands(call) if call.definition.name in PRIMITIVES else []
        sources = (
            [source]
            if (source := self.copied(x))
            else [y for y in inputs if y.shape == x.shape and inputs.count(y) == 1]
        )
        chains = (self._back_to_product(each, steps - 1) for each in sources)
        return next(([*chain, call] for chain in chains if chain), None)

    def _zeroing(self, x: Tensor) -> tuple[Tensor, bool, Tensor] | None:
        """For a choice between zeros and a tensor: its flags, their value for zeros, and that tensor."""
        if call := self.made_by(x, "onnx.Where"):
            flags, chosen, other = operands(call)
            for holds, zeros, rest in ((True, chosen, other), (False, other, chosen)):
                if self.uniform(zeros) == 0 and rest.shape == x.shape:
                    return flags, holds, rest
        return None

    def uniform(self, x: Tensor) -> float | None:
        """The one value that all its elements have."""
        if call := self.made_by(x, "onnx.Expand"):
            return self.uniform(operands(call)[0])
        if call := self.made_by(x, "onnx.ConstantOfShape"):
            return None if call.attrs.get("value") is None else _only_value(call.attrs["value"])
        return None if x.value is None else _only_value(x.value)

    def _emptiness_test(self, flags: Tensor, holds: bool) -> list[Call] | None:
        """The calls, last first, that find the rows whose scores are all minus infinity."""
        calls, is_reduced = list[Call](), False
        while call := self.made_by(flags, "onnx.Cast", "equal", "logical_not", "onnx.ReduceMax", "onnx.ReduceMin"):
            calls.append(call)
            name, (source, *others) = call.definition.name, operands(call)
            if name == "equal":
                return calls if is_reduced and holds and self.uniform(others[0]) == -math.inf else None
            if name.startswith("onnx.Reduce"):
                if is_reduced or holds != (name == "onnx.ReduceMin") or flags.shape != (*source.shape[:-1], 1):
                    return None
                is_reduced = True
            flags, holds = source, holds != (name == "logical_not")
        return None

    def factors(self, x: Tensor, is_transposed: bool, scales: bool = True) -> Iterator[Factor]:
        """The ways to see an operand, with ever fewer calls before the product."""
        scale, repeats = 1.0, 1
        while True:
            yield Factor(x, is_transposed, scale, repeats)
            call, rank = self.producers.get(x), len(x.shape)
            name, inputs = (call.definition.name, operands(call)) if call else ("", [])
            if source := self.copied(x):
                x = source
            elif (
                call
                and name == "onnx.Transpose"
                and list(call.attrs.get("perm") or range(rank)[::-1]) == [*range(rank - 2), rank - 1, rank - 2]
            ):
                x, is_transposed = inputs[0], not is_transposed
            elif (
                name in ("onnx.Expand", "onnx.Tile") and repeats == 1 and (count := _repeats(inputs[0].shape, x.shape))
            ):
                x, repeats = inputs[0], count
            elif scales and (found := _scaled(name, inputs, x)):
                x, scale = found[0], scale * found[1]
            else:
                return


def _is_product(call: Call) -> bool:
    return call.definition.name == "batch_matmul" and call.outputs[0].dtype == "float32" and call.outputs[0].size != 0


def _sides(match: Match) -> list[Tensor]:
    return [*(x for step in match.steps for x in step.operands), *(flags for flags, *_ in match.zeroed)]


def _only_value(value: object) -> float | None:
    array = value if isinstance(value, np.ndarray) else np.asarray(numpy_helper.to_array(value))  # type: ignore[arg-type]
    return float(array.flat[0]) if array.size and (array == array.flat[0]).all() else None


def _repeats(source: Sequence[Dim], shape: Sequence[Dim]) -> int | None:
    is_repeat = len(shape) > 2 and tuple(source) == (*shape[:-3], 1, *shape[-2:]) and isinstance(shape[-3], int)
    return int(shape[-3]) if is_repeat else None


def _scaled(name: str, inputs: Sequence[Tensor], x: Tensor) -> tuple[Tensor, float] | None:
    for position, source in enumerate(inputs if name in ("onnx.Div", "onnx.Mul") else ()):
        if source.shape == x.shape and (scale := scale_of(PRIMITIVES[name], position, inputs[1 - position])):
            return source, scale
    return None


def group_size(factors: Sequence[Sequence[Factor]], heads: Dim) -> int:
    """The most heads that can share their keys and their values."""
    common = set.intersection(*({each.repeats for each in ways} for ways in factors))
    return max(count for count in common if exact_quotient(heads, count) is not None)
