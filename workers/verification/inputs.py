"""Draw inputs that a model can really get: masks of 0 and 1, indices within their tables, and sizes that it accepts."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import onnx

from opforge.dtypes import DType
from workers.compiler.sizing import Ranges
from workers.graph.model import Model, attributes, constant_of, dependents, every_node, reads
from workers.graph.ports import is_bounded
from workers.graph.saving import annotated, types_in
from workers.graph.types import TensorType
from workers.verification.dataflow import MOVERS
from workers.verification.samples import pattern, sample
from workers.verification.sizes import named_shapes, sizes_to_try

# Tried in turn for dynamic dimensions, other than a batch or an image's channels.
DYNAMIC_SIZES = (64, 32, 224, 320, 48, 128, 256, 8, 1)
MAX_DYNAMIC_ELEMENTS = 2**22
# For integers whose use does not show their range. The first that the oracle accepts is used.
INTEGER_RANGES: tuple[tuple[int, int], ...] = ((1, 9), (0, 1), (0, 0))
# A mask is multiplied by a number of at least this size, to shut positions out of a softmax.
MASKING_FACTOR = 1e3
MAX_PATTERN_ELEMENTS = 2**23
ARITHMETIC = {
    *("Abs", "Add", "Clip", "Div", "MatMul", "Max", "Min", "Mod", "Mul", "Neg", "Pow", "Relu", "Sign", "Sub"),
    *("And", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Not", "Or", "Where", "Xor"),
    *("ArgMax", "ArgMin", "Cast", "Concat", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum"),
}


@dataclass(frozen=True)
class Domain:
    """What the nodes that read an input show of its values."""

    is_mask: bool = False
    # Pixels and quantised values take their whole range.
    is_bytes: bool = False
    integers: tuple[int, int] | None = None
    # The constants that it is compared with.
    choices: tuple[int, ...] = ()
    # Whether it is an integer that is only computed with, and so no size, count or index.
    is_amount: bool = False
    # Whether a mask's first row has no padding.
    has_full_row: bool = False
    # For a length: the numbers, and the sizes of inputs by position and axis, that it is the sum of.
    summands: tuple[int | tuple[int, int], ...] = ()


@dataclass(frozen=True)
class Recipe:
    """How to draw inputs that a model accepts."""

    shapes: list[tuple[int, ...]]
    dtypes: list[str]
    domains: list[Domain]
    integers: tuple[int, int]

    def draw(self, kind: str, random: np.random.Generator) -> list[np.ndarray]:
        """`kind` is one of `sample`'s, which "pattern" may follow."""
        return [self._draw(*port, kind, random) for port in zip(self.shapes, self.dtypes, self.domains, strict=False)]

    def _draw(
        self, shape: tuple[int, ...], dtype: str, domain: Domain, kind: str, random: np.random.Generator
    ) -> np.ndarray:
        if domain.is_mask:
            mask = _padding_mask(shape, random).astype(dtype)
            mask.flat[: math.prod(shape[-1:]) * domain.has_full_row] = 1
            return mask
        if domain.summands:
            return np.full(
                shape, sum(n if isinstance(n, int) else self.shapes[n[0]][n[1]] for n in domain.summands), dtype
            )
        base = kind.removesuffix(" pattern")
        if base != kind and (domain.is_bytes or DType(dtype).is_float) and 1 < math.prod(shape) <= MAX_PATTERN_ELEMENTS:
            return pattern(shape, dtype, base, random)
        drawn = sample(shape, dtype, base, random, domain.integers or ((0, 255) if domain.is_bytes else self.integers))
        if domain.is_amount and base == "signed":
            drawn = np.where(random.random(shape) < 0.5, -drawn, drawn)
        if domain.choices:
            # A lone number is a setting, such as a sample rate, which has no other values.
            is_chosen = random.random(shape) < (1 if drawn.size == 1 else 0.5)
            return np.where(is_chosen, random.choice(domain.choices, shape).astype(dtype), drawn)
        return drawn


def _padding_mask(shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    """Each row is ones and then zeros, and about a third of them have no padding."""
    length = shape[-1] if shape else 1
    lengths = random.integers(length // 2, length + length // 4, (*shape[:-1], 1), endpoint=True)
    return np.asarray(np.arange(length) < lengths.clip(1)).reshape(shape)


def is_dynamic(model: Model) -> bool:
    return any(each.shape is None or None in each.shape for each in model.inputs.values())


def recipes(model: Model, like: Sequence[tuple[int, ...]] | None) -> Iterator[Recipe]:
    """In the order to try them in. Dynamic sizes are first as `like` has them."""
    dtypes, uses = [each.dtype or "" for each in model.inputs.values()], _Uses(model)
    found = [uses.domain(name, dtype) for name, dtype in zip(model.inputs, dtypes, strict=True)]
    ranges = INTEGER_RANGES if any(DType(dtype).is_integer for dtype in dtypes) else INTEGER_RANGES[:1]
    domains = dict.fromkeys([tuple(found), (Domain(),) * len(found)])
    candidates, is_ranged = [list(like)] if like else [], bool(model.dims) and is_bounded(model)
    if is_ranged:
        sized = [each.shapes for each in sizes_to_try(Ranges(model.dims), named_shapes(model))]
        candidates += sorted(sized, key=lambda shapes: sum(map(math.prod, shapes)) > MAX_DYNAMIC_ELEMENTS)
    for size, batch in () if is_ranged else product(DYNAMIC_SIZES, (2, 1)):
        shapes = [_filled(each, size, batch) for each in model.inputs.values()]
        if shapes not in candidates and (sum(map(math.prod, shapes)) <= MAX_DYNAMIC_ELEMENTS or not is_dynamic(model)):
            candidates.append(shapes)
    return (Recipe(shapes, dtypes, list(each), ints) for shapes, each, ints in product(candidates, domains, ranges))


def _filled(tensor: TensorType, size: int, batch: int) -> tuple[int, ...]:
    shape = (None,) * 4 if tensor.shape is None else tensor.shape
    guesses = {0: batch, 1: 3} if len(shape) == 4 and shape[3] not in (1, 3, 4) else {0: batch}
    return tuple(guesses.get(axis, size) if known is None else known for axis, known in enumerate(shape))


def _is_cast_to_bool(node: onnx.NodeProto) -> bool:
    return node.op_type == "Cast" and attributes(node).get("to") == onnx.TensorProto.BOOL


class _Uses:
    def __init__(self, model: Model) -> None:
        self.model, self.constants = model, dict(model.weights)
        self.readers = defaultdict[str, list[tuple[onnx.NodeProto, int]]](list)
        for node in every_node(model.nodes):
            for position, name in enumerate(node.input):
                self.readers[name].append((node, position))
            if (array := constant_of(node)) is not None:
                self.constants[node.output[0]] = array
        has_integers = any(DType(each.dtype).is_integer for each in model.inputs.values())
        self.types = types_in(annotated(model)) if has_integers else {}

    def domain(self, name: str, dtype: str) -> Domain:
        uses, is_integer = list(self._uses(name)), DType(dtype).is_integer
        for node, position in (use for use in uses if use[0].op_type == "GroupQueryAttention" and use[1] in (5, 6)):
            if summands := self._cache_length(node):
                return Domain(summands=(*summands, position - 6))
        if is_integer and (ranges := [each for use in uses if (each := self._range(*use))]):
            most = min(int(np.iinfo(dtype).max), *(high for _, high in ranges))
            return Domain(integers=(min(most, max(low for low, _ in ranges)), most))
        # A picture or a map of scores may be called a mask too.
        is_named = re.search("masks?(?![a-z])", name.lower()) and (
            is_integer or len(self.model.inputs[name].shape or ()) < 4
        )
        flags = [is_integer and _is_cast_to_bool(node) for node, _ in uses if node.op_type not in MOVERS | {"Shape"}]
        if dtype != "bool" and (is_named or (flags and all(flags)) or self._shuts_out(uses)):
            has_cache = any(node.op_type == "GroupQueryAttention" for node in self.model.nodes)
            return Domain(is_mask=True, has_full_row=has_cache)
        compared = [self._other(*use) for use in uses if is_integer and use[0].op_type == "Equal"]
        choices = sorted({int(n) for each in compared if each is not None for n in each.flat if np.isfinite(n)})
        choices = choices or [0] * any(flags)
        divides = any(node.op_type in ("BitShift", "Div", "Mod") and position for node, position in uses)
        is_amount = DType(dtype).kind == "int" and self._is_only_computed_with(name)
        return Domain(is_bytes=dtype in ("int8", "uint8") and not divides, choices=tuple(choices), is_amount=is_amount)

    def _cache_length(self, node: onnx.NodeProto) -> list[int | tuple[int, int]]:
        """After this GroupQueryAttention. A query that is no input is taken to be as long as the first one."""
        names, (query, _, _, past), inputs = list(self.model.inputs), node.input[:4], self.model.inputs
        position = names.index(query) if query in names else 0
        if len(inputs[names[position]].shape or ()) < 2 or (
            past and len(inputs.get(past, TensorType()).shape or ()) != 4
        ):
            return []
        if not past:
            return [(position, 1)]
        present, size = self.model.tensors.get([*node.output, ""][1], TensorType()), self._size(past, 2)
        return [size] if size and (present.shape or ())[2:3] == (size,) else [(position, 1), (names.index(past), 2)]

    def _is_only_computed_with(self, name: str) -> bool:
        derived = dependents([name], self.model.nodes)
        return all(
            node.op_type in ARITHMETIC or (node.op_type in MOVERS and derived.isdisjoint(node.input[1:]))
            for node in self.model.nodes
            if not derived.isdisjoint(reads(node))
        )

    def _uses(self, name: str) -> Iterator[tuple[onnx.NodeProto, int]]:
        """The nodes that read a tensor's values, wherever they have been moved or cast to, and at which position."""
        names, seen = [name], {name}
        while names:
            for node, position in self.readers[names.pop()]:
                yield node, position
                if node.op_type == "Concat" or (node.op_type in MOVERS | {"Cast"} and not position):
                    names += set(node.output) - seen
                    seen.update(node.output)

    def _shuts_out(self, uses: Sequence[tuple[onnx.NodeProto, int]]) -> bool:
        """Whether it becomes `(1 - mask) * -10000`, or `bool(1 - mask)`."""
        inverted = (node for node, at in uses if node.op_type in ("Add", "Sub") and self._scalar(node, at) == 1)
        return any(
            _is_cast_to_bool(reader) or (reader.op_type == "Mul" and self._scalar(reader, at) >= MASKING_FACTOR)
            for node in inverted
            for reader, at in self._uses(node.output[0])
        )

    def _range(self, node: onnx.NodeProto, position: int) -> tuple[int, int] | None:
        if node.op_type in ("Gather", "GatherElements") and position == 1:
            size = self._size(node.input[0], attributes(node).get("axis", 0))
            return (0, size - 1) if size else None
        if node.op_type == "GatherBlockQuantized" and position == 1:
            size = self._size(node.input[2], 0)
            return (0, size - 1) if size else None
        if node.op_type in ("GRU", "LSTM", "RNN") and position == 4:
            size = self._size(node.input[0], attributes(node).get("layout", 0))
            return (1, size) if size else None
        return None

    def _size(self, name: str, axis: int) -> int | None:
        shape = self.constants[name].shape if name in self.constants else self.types.get(name, TensorType()).shape
        return shape[axis] if shape and -len(shape) <= axis < len(shape) else None

    def _other(self, node: onnx.NodeProto, position: int) -> np.ndarray | None:
        """A binary node's other operand, if that is a constant."""
        return self.constants.get(node.input[1 - position])

    def _scalar(self, node: onnx.NodeProto, position: int) -> float:
        """The size of the other operand, or 0 if that is no single number."""
        other = self._other(node, position)
        return abs(float(other.item())) if other is not None and other.size == 1 else 0
