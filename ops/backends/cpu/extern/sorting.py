"""Sorting with a binary heap, which needs no memory beyond the items and has no slow input."""

from collections.abc import Callable
from dataclasses import dataclass

from ops.backends.cpu.code import Code, Operand, Value
from ops.backends.cpu.extern.arrays import Array
from ops.backends.cpu.maths.bits import is_nan
from ops.backends.cpu.schedules.loops import grid
from ops.ir.dimensions import Dim

# Items to compare that outweigh handing a task to another thread.
ITEMS_PER_TASK = 4000

Order = Callable[[Value, Value], Value]


@dataclass(frozen=True)
class Heap:
    """The first `size` items, with the one that goes `above` all others at 0."""

    code: Code
    items: Array
    above: Order

    def arrange(self, size: Value) -> None:
        parents = size >> 1
        with self.code.loop(parents) as done:
            place = parents - 1 - done
            self.sink(self.items[place], size, place)

    def pop(self, size: Value) -> Value:
        """The top item. The heap is then one smaller."""
        top = self.items[0]
        self.sink(self.items[size - 1], size - 1)
        return top

    def sink(self, item: Value, size: Value, start: Operand = 0) -> None:
        """Put the item in place of the one at `start`, and let it down to where it belongs."""
        code, items = self.code, self.items
        place, sinking = code.register("int64", 1, start), code.register("bool", 1, True)
        with code.as_long_as(lambda: sinking.get() & (place.get() * 2 + 1 < size)):
            left = place.get() * 2 + 1
            right = (left + 1).at_most(size - 1)
            child = self.above(items[right], items[left]).where(right, left)
            sinking.set(self.above(items[child], item))
            with code.when(sinking.get()):
                items[place.get()] = items[child]
                place.set(child)
        items[place.get()] = item


def _less(a: Value, b: Value) -> Value:
    return (a < b) | (is_nan(b) & ~is_nan(a)) if a.is_float else a < b


def order_by(code: Code, keys: Array, parts: Dim, descending: bool) -> Order:
    """Whether one position comes before another, given `parts` keys for each."""

    def precedes(first: Value, second: Value) -> Value:
        verdict = code.register("bool", 1, first < second)
        # From the last part to the first, which so has the last word.
        with code.loop(parts) as done:
            a, b = (keys.row(position, parts)[parts - 1 - done] for position in (first, second))
            if descending:
                a, b = b, a
            verdict.set(_less(a, b) | (verdict.get() & ~_less(b, a)))
        return verdict.get()

    return precedes


def first_in_order(code: Code, positions: Array, keys: Array, *, descending: bool) -> None:
    """The best so far wait in a heap with their worst on top, so most items cost one comparison."""
    (rows, length, parts), count = keys.shape, code.as_value(positions.shape[1], "int64")
    with grid(code, [rows], rows * length // ITEMS_PER_TASK) as (row,), code.when(count > 0):
        best = positions.row(row, positions.shape[1])
        precedes = order_by(code, keys.row(row, length * parts), parts, descending)
        heap = Heap(code, best, lambda a, b: precedes(b, a))
        with code.loop(count) as position:
            best[position] = position
        heap.arrange(count)
        with code.loop(length, count) as position, code.when(precedes(position, best[0])):
            heap.sink(position, count)
        with code.loop(count) as done:
            best[count - 1 - done] = heap.pop(count - done)
