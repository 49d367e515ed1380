"""The size of a tensor's ordinary values, which its rounding errors are in proportion to."""

import numpy as np

# A mask's values lie within a few octaves of each other, and many octaves above the rest.
MASK_OCTAVES, GAP_OCTAVES = 3, 6
# Of the median. It leaves a normal distribution's largest value as it is, and cuts a long tail.
MAX_SCALE = 16
MIN_SLICE = 32


def magnitudes(values: np.ndarray) -> np.ndarray:
    """With 0 for what is not finite."""
    sizes = np.abs(values, dtype=np.result_type(values.dtype, "float32"))
    return np.where(np.isfinite(sizes), sizes, 0)


def robust_scale(sizes: np.ndarray) -> float:
    """The largest magnitude, were it not for masks and outliers."""
    ordinary = sizes[sizes > 0]
    while ordinary.size:
        least_masked = ordinary.max() / 2**MASK_OCTAVES
        below = ordinary[ordinary < least_masked]
        if (
            not below.size
            or below.max() > ordinary.min(where=ordinary >= least_masked, initial=np.inf) / 2**GAP_OCTAVES
        ):
            middle = ordinary.size // 2
            return min(float(ordinary.max()), MAX_SCALE * float(np.partition(ordinary, middle)[middle]))
        ordinary = below
    return 0


def slice_maxima(sizes: np.ndarray) -> np.ndarray:
    """For each element, the least of its slices' largest values, so that a column of scores is not judged as boxes."""
    least = np.asarray(sizes.max(initial=0))
    for axis, extent in enumerate(sizes.shape):
        if extent > 1 and sizes.size >= MIN_SLICE * extent:
            least = np.minimum(least, sizes.max(tuple(set(range(sizes.ndim)) - {axis}), keepdims=True))
    return least
