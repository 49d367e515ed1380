"""The ranges of a model's activations on a data set, by each of several methods."""

import io
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass

import numpy as np
from onnxruntime.quantization.calibrate import HistogramCollector

from workers.graph.model import Model
from workers.precision.evaluation import Evaluation

Range = tuple[float, float]

MAX_SAMPLES = 512
BINS, MIN_BINS, PERCENTILES = 4096, 8, (99.999, 99.99, 99.9)
# An activation's last bits depend on the CPU. With only these kept, the artifact's bytes seldom do.
RANGE_BITS, MEAN_BITS = 8, 7
# Past these, a scale or a product of two scales would leave float32's normal numbers.
LEAST_EXTENT, MOST_EXTENT = 1e-15, 1e15


@dataclass(frozen=True)
class Calibration:
    """A tensor that was always zero, or not finite, is left out."""

    # By the name of the method.
    ranges: dict[str, dict[str, Range]]
    # For each position along the second axis, which has the channels.
    means: dict[str, np.ndarray]


@np.errstate(all="ignore")
def calibrate(model: Model, tensors: Sequence[str], evaluation: Evaluation) -> Calibration:
    """ONNX Runtime's collector is fed sample by sample. Its calibraters would hold every activation of every one."""
    if not tensors:
        return Calibration({"min-max": {}}, {})
    numbers = evaluation.dataset.spread(MAX_SAMPLES)
    with evaluation.loaded(model, tensors) as run, redirect_stdout(io.StringIO()):

        def activations() -> Iterator[dict[str, np.ndarray]]:
            return (dict(zip(tensors, evaluation.results(run, number), strict=True)) for number in numbers)

        ends, means = _ends_and_means(activations())
        ends = {name: _outwards(pair) for name, pair in ends.items() if LEAST_EXTENT < pair[1] - pair[0] < MOST_EXTENT}
        ranges = {"min-max": {name: (float(low), float(high)) for name, (low, high) in ends.items()}}
        if ends:
            collector = HistogramCollector("percentile", False, BINS, 0, 100, "same")
            # With the ends known first, no histogram has to grow.
            collector.collect(ends)
            for arrays in activations():
                collector.collect({name: arrays[name] for name in ends})
            for collector.percentile in PERCENTILES:
                ranges[f"percentile {collector.percentile}"] = _percentile_ranges(collector, ranges["min-max"])
    return Calibration(ranges, {name: _coarse(each) for name, each in means.items()})


def _outwards(ends: np.ndarray) -> np.ndarray:
    return np.copysign(_coarse(np.abs(ends), RANGE_BITS, np.ceil), ends)


def _coarse(values: np.ndarray, bits: int = MEAN_BITS, rounding: np.ufunc = np.rint) -> np.ndarray:
    step = np.ldexp(values.dtype.type(1), np.frexp(np.abs(values).max())[1] - bits)
    return rounding(values / step) * step


def _ends_and_means(
    samples: Iterator[dict[str, np.ndarray]],
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    ends, means = dict[str, np.ndarray](), dict[str, np.ndarray]()
    for count, arrays in enumerate(samples, 1):
        for name, array in arrays.items():
            low, high = ends.get(name, (0, 0))
            ends[name] = np.array([array.min(initial=low), array.max(initial=high)], "float32")
            if array.ndim > 1 and array.size:
                mean = array.mean((0, *range(2, array.ndim)), "float64")
                old = means.get(name, mean)
                # A size that the data decides is no layer's channels.
                means[name] = old + (mean - old) / count if old.shape == mean.shape else mean
    return ends, means


def _percentile_ranges(collector: HistogramCollector, whole: dict[str, Range]) -> dict[str, Range]:
    ranges = {}
    for name, (low, high, *_) in collector.compute_collection_result().items():
        width = 2 * max(map(abs, whole[name])) / BINS
        # It gives the lower edge of the last bin that counts.
        low, high = min(float(low), 0), min(max(float(high) + width, 0), whole[name][1])
        # Of a sparse tensor, the few values are all that there is to keep.
        ranges[name] = (low, high) if high - low > MIN_BINS * width else whole[name]
    return ranges
