"""TensorFlow and Paddle state int8 in floats. As QuantizeLinear and DequantizeLinear, it is run in integers."""

import numpy as np

from workers.graph.builder import GraphBuilder, Value


def rounded(g: GraphBuilder, x: Value, least: int, most: int) -> Value:
    """To the nearest whole number in this range, and at a tie to the even one."""
    if x.dtype != "float32" or not (dtype := _byte_for(least, most)):
        return g.Clip(g.Round(x), least, most)
    held = x if most - least == 255 else g.Clip(x, least, most)
    return g.cast(g.QuantizeLinear(held, np.float32(1), np.zeros((), dtype)), "float32")


def whole(g: GraphBuilder, steps: Value, least: int, most: int) -> Value:
    """Say that these are whole numbers in this range."""
    dtype = _byte_for(least, most)
    return g.cast(g.cast(steps, dtype), "float32") if dtype and steps.dtype == "float32" else steps


def scaled(g: GraphBuilder, steps: Value, step: Value, zero: Value | None = None) -> Value:
    """`(steps - zero) * step`, where the last two are shaped to broadcast."""
    integers = _as_bytes(g, steps, "int8" if zero is None else "uint8")
    zeros = np.zeros(()) if zero is None else zero.value
    if integers and integers.shape is not None and step.value is not None and zeros is not None:
        scales, zeros = np.broadcast_arrays(step.value, zeros)
        axes = [axis - scales.ndim for axis, extent in enumerate(scales.shape) if extent > 1]
        is_grid = (scales > 0).all() and np.isfinite(scales).all() and _fits(zeros, str(integers.dtype))
        if (
            is_grid
            and len(axes) < 2
            and scales.ndim <= integers.rank
            and all(integers.dims[n] == scales.size for n in axes)
        ):
            operands = (each.reshape([-1] * len(axes)) for each in (scales, zeros.astype(integers.dtype)))
            return g.DequantizeLinear(integers, *operands, axis=axes[0] + integers.rank if axes else None)
    return (steps if zero is None else steps - zero) * step


def _byte_for(least: float, most: float) -> str | None:
    return next((dtype for dtype in ("uint8", "int8") if _fits(np.array([least, most]), dtype)), None)


def _fits(values: np.ndarray, dtype: str) -> bool:
    return np.array_equal(values, np.rint(values).clip(np.iinfo(dtype).min, np.iinfo(dtype).max))


def _as_bytes(g: GraphBuilder, steps: Value, dtype: str) -> Value | None:
    """A constant gets this dtype."""
    if steps.dtype != "float32":
        return None
    if steps.value is not None:
        return g.cast(steps, dtype) if _fits(steps.value, dtype) else None
    cast = next((node for node in reversed(g.nodes) if steps.name in node.output), None)
    source = g.values[cast.input[0]] if cast and cast.op_type == "Cast" else None
    return source if source and source.dtype in ("int8", "uint8") else None
