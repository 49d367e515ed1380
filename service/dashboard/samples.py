"""The requests that the Compile page opens with."""

from typing import Any

CATALOGUE = {"op": "batch_matmul", "inputs": [{"shape": [8, 128, 64]}, {"shape": [8, 64, 128]}]}

_SUBSET = '''\
def scaled_matmul_relu(a, b, *, alpha=1.0):
    """max(alpha * a @ b, 0)"""
    n, k = a.shape
    c = compute((n, b.shape[1]), lambda i, j: sum(a[i, r] * b[r, j] for r in range(k)))
    return maximum(alpha * c, 0)
'''
_TE = '''\
import numpy as np
from tvm import te, topi


def scaled_matmul_relu(a, b, *, alpha=1.0):
    """Tensors that are returned get opforge's schedules."""
    k = te.reduce_axis((0, a.shape[1]), "k")
    c = te.compute((a.shape[0], b.shape[1]), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k), name="c")
    return topi.nn.relu(c * alpha)


def reference(a, b, *, alpha=1.0):
    return np.maximum(alpha * (a @ b), 0)
'''
_SCHEDULED = '''\
from tvm import s_tir, te


def matmul(a, b):
    """A schedule that is returned is lowered as written. Profile times it beside opforge's."""
    k = te.reduce_axis((0, a.shape[1]), "k")
    c = te.compute((a.shape[0], b.shape[1]), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k), name="c")
    s = s_tir.Schedule(te.create_prim_func([a, b, c]))
    i, j, k = s.get_loops("c")
    jo, ji = s.split(j, [None, 16])
    s.reorder(jo, i, k, ji)
    s.vectorize(ji)
    s.parallel(jo)
    s.decompose_reduction("c", k)
    return s


def reference(a, b):
    return a @ b
'''
_MATRICES = [{"shape": [128, 64]}, {"shape": [64, 128]}]

# For the editor, which opens with the first.
SOURCES: dict[str, dict[str, Any]] = {
    "Python subset": {"source": _SUBSET, "inputs": _MATRICES},
    "TE": {"source": _TE, "language": "tvm", "inputs": _MATRICES},
    "TE with a schedule": {"source": _SCHEDULED, "language": "tvm", "inputs": _MATRICES, "profile": True},
}
