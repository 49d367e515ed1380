"""Weights in int8: symmetric, with a scale for each output channel."""

import numpy as np
import onnx

from workers.graph.builder import Value
from workers.graph.model import Model
from workers.precision.editing import Editor

MAX_WEIGHT, MAX_ACTIVATION = 127, 255
# For a sum of products, and for the bias that is added to it, so that the two fit int32.
MAX_SUM = 2**30
LEAST_SCALE = 1e-20


def channel_scales(
    weights: np.ndarray, axis: int, least: np.ndarray | float = 0, max_weight: int = MAX_WEIGHT
) -> np.ndarray:
    sizes, others = np.abs(weights), tuple(each for each in range(weights.ndim) if each != axis)
    scales = np.maximum(sizes.max(others) / max_weight, sizes.sum(others, "float64") * MAX_ACTIVATION / MAX_SUM)
    return np.maximum(scales, np.maximum(least, LEAST_SCALE)).astype("float32")


def along(vector: np.ndarray, axis: int, rank: int) -> np.ndarray:
    return vector.reshape(-1, *[1] * (rank - 1 - axis))


class Int8Editor(Editor):
    """Layers that share their weights go on sharing them."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._made: dict[tuple[str, bytes, int, bool], Value] = {}

    def integers(self, weights: Value, scales: np.ndarray, axis: int, transposed: bool = False) -> Value:
        if (key := (weights.name, scales.tobytes(), axis, transposed)) not in self._made:
            steps = np.rint(weights.known("weights") / along(scales, axis, weights.rank)).astype("int8")
            self._made[key] = self.constant(np.ascontiguousarray(steps.T if transposed else steps), name=weights.name)
        return self._made[key]

    def embedding(self, node: onnx.NodeProto) -> list[onnx.NodeProto]:
        """Only the rows that are looked up become floats, each by its own scale."""

        def looked_up(_: Editor, table: Value, indices: Value, **__: int) -> Value:
            scales = channel_scales(table.known("table"), 0)
            rows = self.cast(self.Gather(self.integers(table, scales, 0), indices), "float32")
            return rows * self.Gather(self.constant(scales[:, None]), indices)

        indices = self.operands(node)[1]
        indices.dtype = indices.dtype or "int64"
        return self.apply(looked_up, node)
