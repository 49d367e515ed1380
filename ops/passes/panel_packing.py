"""Float weights that are better kept in `ops.library.panel_weights` than packed for one product.

A table that is both looked up and multiplied by is then stored once. And a product of a few rows waits for memory, so
weights that lose nothing in 16 bits are kept in those.
"""

import math

import numpy as np

from opforge.graph import Call, Graph, Tensor
from opforge.plugin import Definition, Registry
from ops.ir.dimensions import least
from ops.library.panel_weights import PANEL_MATMUL, PANEL_ROWS, Panels, half_dtype_of
from ops.library.views import LEADING_PART
from ops.passes.graph_editor import GraphEditor

MIN_WEIGHTS = 2**16
FEW_ROWS = 4


def with_panel_weights(graph: Graph, registry: Registry) -> Graph:
    tables = {call: table for call in graph.calls if (table := _table(call)) is not None}
    # Each call's matrix, with a row for each column of a product's result. Tied ones are one object.
    matrices = dict[Call, np.ndarray]()
    for call in graph.calls:
        if (matrix := _matrix(call)) is None:
            continue
        tied = [reader for reader, table in tables.items() if _are_equal(table, matrix)]
        if tied or (least(math.prod(call.outputs[0].shape[:-1])) <= FEW_ROWS and half_dtype_of(matrix)):
            matrices |= dict.fromkeys([call, *tied], tables[tied[0]] if tied else matrix)
    if not matrices:
        return graph

    g, made = GraphEditor(graph, registry), dict[int, Panels]()

    def on_panels(definition: Definition, first: Tensor | None, matrix: np.ndarray, **attrs: object) -> Tensor:
        panels = made.get(id(matrix)) or made.setdefault(id(matrix), Panels.of_floats(matrix))
        return g.call(definition, [first, *panels.arrays], panels.attrs | attrs)[0]

    for call in graph.calls:
        g.node, matrix = call.name, matrices.get(call)
        if matrix is None:
            g.keep(call)
        elif call in tables:
            g.keep(call, on_panels(PANEL_ROWS, call.inputs[1], matrix, shape=matrix.shape, is_checked=True))
        else:
            y = on_panels(PANEL_MATMUL, call.inputs[0], matrix, rounds=False)
            y = y if y.shape[-1] == len(matrix) else g.call(LEADING_PART, [y], {"axis": -1, "length": len(matrix)})[0]
            g.keep(call, g.as_gemm(call, y, (*call.inputs, None)[2]))
    return g.finished()


def _large_matrix(x: Tensor | None) -> np.ndarray | None:
    return (
        x.value
        if x and x.dtype == "float32" and len(x.shape) == 2 and x.value is not None and x.size >= MIN_WEIGHTS
        else None
    )


def _table(call: Call) -> np.ndarray | None:
    return (
        _large_matrix(call.inputs[0]) if call.definition.name == "onnx.Gather" and not call.attrs.get("axis") else None
    )


def _matrix(call: Call) -> np.ndarray | None:
    attrs = call.attrs
    if call.definition.name not in ("batch_matmul", "onnx.Gemm") or attrs.get("adj_x") or attrs.get("transA"):
        return None
    matrix = _large_matrix(call.inputs[1])
    return matrix if matrix is None or attrs.get("adj_y") or attrs.get("transB") else matrix.T


def _are_equal(a: np.ndarray, b: np.ndarray) -> bool:
    return a.shape == b.shape and all(map(np.array_equal, np.array_split(a, 256), np.array_split(b, 256)))
