"""Sources of TVM code, and builds of them."""

import textwrap

import pytest

from opforge.errors import InputError

IMPORTS = """\
import numpy as np
import tvm
from tvm import relax, s_tir, te, tirx, topi
from tvm.script import ir as I, relax as R, tirx as T
"""
# The number of a source's first line of its own.
FIRST_LINE = IMPORTS.count("\n") + 1

MATMUL = """
def matmul(a, b):
    k = te.reduce_axis((0, a.shape[1]), "k")
    panel = te.compute(b.shape, lambda q, j: b[q, j], name="panel")
    c = te.compute((a.shape[0], b.shape[1]), lambda i, j: te.sum(a[i, k] * panel[k, j], axis=k), name="c")
    s = s_tir.Schedule(te.create_prim_func([a, b, c]))
    i, j, k = s.get_loops("c")
    jo, ji = s.split(j, [None, 16])
    s.reorder(jo, i, k, ji)
    s.compute_at("panel", jo)
    s.vectorize(ji)
    s.parallel(jo)
    s.decompose_reduction("c", k)
    return s
"""


def source_of(text):
    return IMPORTS + textwrap.dedent(text).lstrip("\n")


def spec_of(text, *arrays, **options):
    inputs = [{"shape": list(array.shape), "dtype": array.dtype.name} for array in arrays]
    return {"source": source_of(text), "language": "tvm", "inputs": inputs} | options


def build(forge, text, *arrays, **options):
    return forge.spec(**spec_of(text, *arrays, **options))


def refusal_of(forge, text, *arrays, **options):
    with pytest.raises(InputError) as refusal:
        build(forge, text, *arrays, **options)
    return refusal.value
