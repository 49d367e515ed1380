"""Which stages are stored, and which are computed inside their readers."""

import numpy as np
import pytest

from tests.support.passes import module_after, names

ROWS = {
    "a chain": ("a = Exp(x) b = Neg(a) y = Abs(b)", ["y"]),
    "two reads of one element": ("a = Exp(x) y = Mul(a, a)", ["y"]),
    "reads of two elements": ("a = Exp(x) t = Gather(a, backwards) y = Add(a, t)", ["a", "y"]),
    "a view that is read twice": ("t = Slice(x, zero, one) a = Add(x, t) y = Mul(a, t)", ["y"]),
    "a broadcast": ("s = Slice(x, zero, one) a = Exp(s) y = Add(a, x)", ["a", "y"]),
    "an epilogue": ("p = MatMul(x, w) a = Add(p, x) y = Relu(a)", ["y"]),
    "an operand of a product": ("a = Exp(x) y = MatMul(a, w)", ["a", "y"]),
    "two products in a sum": ("p = MatMul(x, w) q = MatMul(w, x) y = Add(p, q)", ["p", "y"]),
}
WEIGHTS = {"w": (8, 8), "zero": [0], "one": [1], "backwards": np.arange(8)[::-1]}


@pytest.mark.parametrize(("body", "stored"), ROWS.values(), ids=ROWS)
def test_only_what_would_be_computed_again_is_stored(forge, body, stored):
    assert names(module_after(forge, "fuse", f"g (float[8,8] x) => (y) {{ {body} }}", **WEIGHTS).roots) == stored


def test_a_root_knows_the_reduction_that_it_finishes(forge):
    module = module_after(forge, "fuse", "g (float[8,8] x) => (y) { p = MatMul(x, w) y = Relu(p) }", **WEIGHTS)
    assert [(root.node, reduction.node) for root, reduction in module.roots.items()] == [("y", "p")]


def test_the_reference_kernels_fuse_nothing(forge):
    module = module_after(forge, "fuse", "g (float[8] x) => (y) { a = Exp(x) y = Neg(a) }", kernels="reference")
    assert names(module.roots) == ["a", "y"]


def test_a_gpus_function_reads_no_more_buffers_than_it_may(forge):
    ports = ", ".join(f"float[4] x{n}" for n in range(128))
    sums = " ".join(f"x{128 + n} = Add(x{2 * n}, x{2 * n + 1})" for n in range(127))
    text = f"g ({ports}) => (x254) {{ {sums} }}"
    assert names(module_after(forge, "fuse", text).roots) == ["x254"]
    assert names(module_after(forge, "fuse", text, target="x86-64-v3+opencl").roots) == ["x252", "x253", "x254"]
