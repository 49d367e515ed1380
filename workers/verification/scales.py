"""The size of a tensor's ordinary values, which its rounding errors are in proportion to."""

import numpy as np

# Magnitudes are two groups if at least this many octaves between them are empty.
MIN_GAP = 3
# Chance leaves a gap above the smallest few, so its octaves times the values below it must come to this.
MIN_EVIDENCE = 12
# Of the median. It leaves a normal distribution's largest value as it is, and cuts a long tail.
MAX_SCALE = 16
MIN_SLICE = 32


def magnitudes(values: np.ndarray) -> np.ndarray:
    """With 0 for what is not finite."""
    sizes = np.abs(values, dtype=np.result_type(values.dtype, "float32"))
    return np.where(np.isfinite(sizes), sizes, 0)


def robust_scales(sizes: np.ndarray) -> np.ndarray:
    """For each value, the largest of its group but for outliers. So a mask counts for nothing but itself."""
    if not sizes.any():
        return np.zeros(())
    octaves = np.frexp(sizes)[1]
    first = int(octaves.min(where=sizes > 0, initial=octaves.max()))
    counts = np.bincount(octaves[sizes > 0] - first)
    used = np.flatnonzero(counts)
    gaps, below = np.diff(used) - 1, np.cumsum(counts[used])[:-1]
    groups = np.split(used, np.flatnonzero((gaps >= MIN_GAP) & (gaps * below >= MIN_EVIDENCE)) + 1)
    scales = np.zeros(len(counts))
    for group in groups:
        totals = np.cumsum(counts[group])
        median = group[np.searchsorted(totals, totals[-1] / 2)]
        # A value of the octave n is from 2**(n - 1) up to 2**n.
        largest = sizes.max(where=octaves <= first + group[-1], initial=0)
        scales[group] = min(float(largest), MAX_SCALE * np.ldexp(0.75, first + int(median)))
    if len(groups) == 1:
        return np.asarray(scales[0])
    # A zero is taken for one of the ordinary values: the most common below the largest.
    ordinary = max(groups[:-1], key=lambda group: counts[group].sum())[0]
    return scales[np.where(sizes > 0, octaves - first, ordinary)]


def slice_maxima(sizes: np.ndarray) -> np.ndarray:
    """For each element, the least of its slices' largest values, so that a column of scores is not judged as boxes."""
    least = np.asarray(sizes.max(initial=0))
    for axis, extent in enumerate(sizes.shape):
        if extent > 1 and sizes.size >= MIN_SLICE * extent:
            least = np.minimum(least, sizes.max(tuple(set(range(sizes.ndim)) - {axis}), keepdims=True))
    return least
