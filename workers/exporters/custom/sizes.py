"""A constant that differs between traces, as the formula of the dynamic sizes that gives it in every one."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce
from itertools import combinations, product

import numpy as np

from opforge.errors import InputError
from workers.graph.builder import GraphBuilder, Value
from workers.graph.composites import floor_mod

MAX_DIVISOR = 16
MAX_VARYING_ELEMENTS = 64
# A float may be a multiple of a count to such a power, as in a mean, a variance or a scale of attention.
POWERS, OFFSETS = (1, -1, 0.5, -0.5), (0, -1, 1)


def needs_sizes(reason: str) -> InputError:
    problem = f"an export cannot leave its input's sizes open, since {reason}; give the model's shapes in \"inputs\""
    return InputError("open_shape", problem)


@dataclass(frozen=True)
class Count:
    """The sum, or else the product, of some of the dynamic sizes."""

    members: tuple[int, ...]
    is_sum: bool = False

    def at(self, sizes: Sequence[int]) -> int:
        members = [sizes[member] for member in self.members]
        return sum(members) if self.is_sum else math.prod(members)

    def emitted(self, sizes: Sequence[Value]) -> Value:
        return reduce(Value.__add__ if self.is_sum else Value.__mul__, (sizes[member] for member in self.members))


def _counts(size_count: int) -> Iterator[Count]:
    for length, is_sum in product(range(1, size_count + 1), (False, True)):
        yield from (Count(members, is_sum) for members in combinations(range(size_count), length))
    yield from (Count((member, member)) for member in range(size_count))


@dataclass(frozen=True)
class Sizes:
    """The dynamic sizes as scalars of the graph, and what each trace took them to be."""

    g: GraphBuilder
    values: Sequence[Value]
    traced: Sequence[Sequence[int]]

    def merged(self, arrays: list[np.ndarray]) -> Value:
        g, first = self.g, arrays[0]
        if all(each is first or each.tobytes() == first.tobytes() for each in arrays):
            return g.constant(first)
        if first.size > MAX_VARYING_ELEMENTS or first.ndim > 1:
            raise needs_sizes("it makes a table from them")
        elements = [self._element(column) for column in np.stack(arrays).reshape(len(arrays), -1).T]
        return g.Concat(*(g.Unsqueeze(each, [0]) for each in elements), axis=0) if first.ndim else elements[0]

    def _element(self, numbers: np.ndarray) -> Value:
        if (numbers == numbers[0]).all():
            return self.g.constant(numbers[0])
        for count in _counts(len(self.values)):
            counts = [count.at(sizes) for sizes in self.traced]
            fit = self._real if numbers.dtype.kind == "f" else self._whole
            if len(set(counts)) > 1 and (value := fit(count, counts, numbers)):
                return self.g.cast(value, numbers.dtype.name)
        raise needs_sizes("it does arithmetic on them that is no plain sum, product or quotient")

    def _whole(self, count: Count, counts: list[int], array: np.ndarray) -> Value | None:
        """As `(factor * count + offset) // divisor`."""
        pairs = sorted(zip(counts, map(int, array), strict=True))
        (low, at_low), (high, at_high) = pairs[0], pairs[-1]
        factor, divisor = Fraction(at_high - at_low, high - low).limit_denominator(MAX_DIVISOR).as_integer_ratio()
        least = at_low * divisor - factor * low
        offsets = [b for b in range(least, least + divisor) if all((factor * n + b) // divisor == y for n, y in pairs)]
        if not offsets:
            return None
        value = count.emitted(self.values)
        value = value if factor == 1 else value * factor
        value = value + offsets[0] if offsets[0] else value
        if divisor == 1:
            return value
        return (value - floor_mod(self.g, value, self.g.constant(divisor, "int64"))) / divisor

    def _real(self, count: Count, counts: list[int], numbers: np.ndarray) -> Value | None:
        """As `factor * (count + offset) ** power`."""
        for power, offset in product(POWERS, OFFSETS):
            powers = (np.array(counts, "float64") + offset) ** power
            factor = float(numbers[0]) / powers[0]
            if np.allclose(factor * powers, numbers, 4 * np.finfo(numbers.dtype).eps, 0):
                working = np.result_type(numbers.dtype, "float32").name
                base = self.g.cast(count.emitted(self.values) + offset, working)
                return (base if power == 1 else self.g.Pow(base, self.g.constant(power, working))) * factor
        return None
