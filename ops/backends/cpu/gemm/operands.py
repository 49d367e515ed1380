"""A product's operands as a microkernel takes them: `kr` terms of the sum to a step."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from opforge.plugin import Target
from ops.backends.cpu.code import Code, Value
from ops.backends.cpu.emitter import Emitter, Place, Places
from ops.backends.cpu.gemm.microkernels import Microkernel, elementwise_microkernel, microkernel_for
from ops.backends.cpu.gemm.products import Product
from ops.backends.cpu.schedules.loops import MAX_UNROLLED_WINDOW, ceil_div, padded, serial, window_points
from ops.ir.dimensions import exact_quotient, is_static
from ops.ir.expressions import Expr
from ops.ir.indices import Axis
from ops.ir.nests import Loop

FROM_BITS = "bfloat16_from_bits"


class Operands:
    """The innermost loop of `product.depth` counts steps. Its last step moves back to end with the terms, so that no
    read leaves the left operand, and the right one is 0 for the terms that this repeats."""

    def __init__(self, code: Code, product: Product) -> None:
        self.code, self.factors = code, (product.left, product.right)
        self.microkernel = microkernel_of(code.target, *self.factors)
        terms = product.depth[-1].extent
        if not is_static(terms) and exact_quotient(terms, self.microkernel.kr) is None:
            self.microkernel = elementwise_microkernel(code.target, product.right.dtype)
        if self.microkernel.right != product.right.dtype:
            product = replace(product, left=narrow(product.left), right=narrow(product.right))
        self.kr, self.terms = self.microkernel.kr, product.depth
        steps = ceil_div(self.terms[-1].extent, self.kr)
        inner = Loop(Axis(steps), steps) if self.kr > 1 else self.terms[-1]
        self.product = replace(product, depth=[*self.terms[:-1], inner])
        self.steps = math.prod(loop.extent for loop in self.product.depth)
        # Of the outermost loop of the sum, from which blocks are cut.
        self.steps_an_iteration = math.prod(int(loop.extent) for loop in self.product.depth[1:])

    def each_step(self, top: Value, count: Value, step: Callable[[Places, Value], None]) -> None:
        """Call `step` in loops over one block of the sum, with the places and the step's number in the block."""
        first, *rest = self.product.depth
        rolled, windows = window_points(rest, MAX_UNROLLED_WINDOW)
        with self.code.loop(count / self.steps_an_iteration) as number, serial(self.code, rolled) as inner:
            k, places = number, inner | {first.axis: Place(top / self.steps_an_iteration + number)}
            for loop in rolled:
                k = k * loop.extent + inner[loop.axis].base  # type: ignore[operator]
            for offset, window in enumerate(windows):
                step(places | window, k * len(windows) + offset)

    def _step(self, places: Places) -> Place:
        return places[self.product.depth[-1].axis]

    def _terms(self, places: Places) -> Place:
        """A lane for each term of the step."""
        step, extent, kr = self._step(places), self.terms[-1].extent, self.kr
        if not isinstance(extent, int):
            return Place(None if step.base is None else step.base * kr, step.offsets * kr + np.arange(kr))
        lanes, last = np.arange(kr).clip(max=extent - 1), max(extent - kr, 0)
        if step.base is None:
            return Place(None, np.minimum(step.offsets * kr, last) + lanes)
        first = (step.base + int(step.offsets[0])) * kr
        return Place(first.at_most(last) if extent % kr else first, lanes)

    def _repeats(self) -> np.ndarray:
        """Which lanes of the last step hold a term for the second time."""
        extent, lanes = self.terms[-1].extent, np.arange(self.kr)
        if not isinstance(extent, int):
            return lanes < 0
        return lanes >= extent if extent < self.kr else lanes < -extent % self.kr

    def left(self, places: Places) -> Value:
        if self.kr > 1:
            places = places | {self.terms[-1].axis: self._terms(places)}
        terms = Emitter(self.code, places).value(self.product.left).spread(self.kr)
        if not (self.microkernel.accumulator.is_float and self._repeats().any()):
            return terms
        # An infinity times the right operand's 0 would be NaN.
        return self._is_last(places).where(
            terms & self.code.vector((~self._repeats() * 0xFFFF).tolist(), "uint16"), terms
        )

    def _is_last(self, places: Places) -> Value:
        step = self._step(places)
        number = self.code.as_value(0, "int64") if step.base is None else step.base
        return number.equals(self.product.depth[-1].extent - 1 - int(step.offsets[0]))

    def right_words(self, places: Places, used: int, lanes: int) -> Value:
        """For the `used` columns that `places` has, and 0 in the other lanes."""

        def vector(at: Places) -> Value:
            value = Emitter(self.code, at).value(self.product.right)
            return padded(value.spread(used), lanes, 0) if used < lanes else value.spread(lanes)

        if self.kr == 1:
            return vector(places)
        terms, code = self._terms(places), self.code
        rows = [vector(places | {self.terms[-1].axis: Place(terms.base).shifted(at)}) for at in terms.offsets]
        is_last = self._is_last(places)
        rows = [is_last.where(0, row) if repeats else row for row, repeats in zip(rows, self._repeats(), strict=True)]
        return code.shuffle(rows, np.arange(self.kr * lanes).reshape(self.kr, -1).T.ravel().tolist()).view(
            self.microkernel.word
        )

    def as_words(self, values: np.ndarray) -> np.ndarray:
        """A constant right operand, whose last two axes are the innermost terms and the columns."""
        if self.kr == 1:
            return values
        extent, steps = int(self.terms[-1].extent), int(self.product.depth[-1].extent)
        firsts = np.minimum(np.arange(steps) * self.kr, max(extent - self.kr, 0))
        grouped = values.take(np.add.outer(firsts, np.arange(self.kr)), -2, mode="clip")
        grouped[..., -1, self._repeats(), :] = 0
        return in_words(grouped, self.microkernel.word)


def in_words(steps: np.ndarray, word: str) -> np.ndarray:
    """The last two axes are a step's terms and the columns. Each column's terms become one word."""
    return np.ascontiguousarray(steps.swapaxes(-1, -2)).view(word)[..., 0]


def microkernel_of(target: Target, left: Expr, right: Expr) -> Microkernel:
    ours, theirs = ("bfloat16" if x.op == FROM_BITS else narrow(x).dtype for x in (left, right))
    found = microkernel_for(target, ours, theirs)
    return found if found and found.accumulator == right.dtype else elementwise_microkernel(target, right.dtype)


def narrow(operand: Expr) -> Expr:
    """What a factor was before it was widened for the sum."""
    is_widened = operand.op == "cast" and operand.args[0].dtype.accumulator == operand.dtype
    return operand.args[0] if is_widened or operand.op == FROM_BITS else operand
