"""What Paddle's ops compute, as plain loops."""

import math
from itertools import product

import numpy as np


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def standardised(x, axes, epsilon=1e-5):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


def assigned(x, index, value):
    result = x.copy()
    result[index] = value
    return result


def convolution(x, w, stride, pads, dilation=1):
    """`pads` is a pair for each of the two axes."""
    x, groups = np.pad(x, [(0, 0), (0, 0), *pads]), x.shape[1] // w.shape[1]
    spans = [(extent - 1) * dilation + 1 for extent in w.shape[2:]]
    windows = np.lib.stride_tricks.sliding_window_view(x, spans, (2, 3))[
        :, :, ::stride, ::stride, ::dilation, ::dilation
    ]
    pairs = zip(np.split(windows, groups, 1), np.split(w, groups), strict=True)
    return np.concatenate([np.einsum("nchwij,ocij->nohw", *pair) for pair in pairs], 1)


def transposed_convolution(x, w, stride, pad, size):
    full = np.zeros((len(x), w.shape[1], *(n * stride + k for n, k in zip(x.shape[2:], w.shape[2:], strict=True))))
    for row, column in np.ndindex(x.shape[2:]):
        patch = full[:, :, row * stride :, column * stride :][:, :, : w.shape[2], : w.shape[3]]
        patch += np.einsum("nc,coij->noij", x[:, :, row, column], w)
    return full[:, :, pad : pad + size[0], pad : pad + size[1]]


def pool(x, kind, extent, stride, pad, ceil_mode=False, exclusive=True):
    rounded = math.ceil if ceil_mode else math.floor
    result = np.empty((*x.shape[:2], *(rounded((n + 2 * pad - extent) / stride) + 1 for n in x.shape[2:])))
    for place in np.ndindex(result.shape[2:]):
        starts = np.array(place) * stride - pad
        ends = np.minimum(starts + extent, np.array(x.shape[2:]) + pad)
        window = x[:, :, max(starts[0], 0) : ends[0], max(starts[1], 0) : ends[1]]
        divisor = window[0, 0].size if exclusive else np.prod(ends - starts)
        result[:, :, *place] = window.max((2, 3)) if kind == "max" else window.sum((2, 3)) / divisor
    return result


def adaptive_pool(x, reduce, counts):
    for axis, count in enumerate(counts, 2):
        size = x.shape[axis]
        bins = [range(at * size // count, math.ceil((at + 1) * size / count)) for at in range(count)]
        x = np.stack([reduce(x.take(each, axis), axis) for each in bins], axis)
    return x


def _cubic_weight(gap, a=-0.75):
    return (a + 2) * gap**3 - (a + 3) * gap**2 + 1 if gap <= 1 else a * (gap**3 - 5 * gap**2 + 8 * gap - 4)


def interpolated(x, method, sizes, align_corners=False, align_mode=0, scale=None):
    for axis, count in enumerate(sizes, 2):
        size, weights = x.shape[axis], np.zeros((count, x.shape[axis]))
        step = 0 if count == 1 else (size - 1) / (count - 1) if align_corners else 1 / (scale or count / size)
        for at in range(count):
            is_centred = not align_corners and (method == "bicubic" or (method, align_mode) == ("bilinear", 0))
            place = (at + 0.5) * step - 0.5 if is_centred else at * step
            low = math.floor(place)
            taps = {
                "nearest": {int(place + 0.5 * align_corners): 1},
                "bilinear": {low: 1 - (place - low), low + 1: place - low},
                "bicubic": {tap: _cubic_weight(abs(place - tap)) for tap in range(low - 1, low + 3)},
            }
            for tap, weight in taps[method].items():
                weights[at, np.clip(tap, 0, size - 1)] += weight
        x = np.moveaxis(np.tensordot(weights, x, (1, axis)), 0, axis)
    return x


def _cell(mode, x, state, w, u, b, c):
    own, kept = x @ w.T + b, state[0] @ u.T + c
    if mode == "LSTM":
        enter, forget, news, out = np.split(own + kept, 4)
        cell = sigmoid(forget) * state[1] + sigmoid(enter) * np.tanh(news)
        return sigmoid(out) * np.tanh(cell), cell
    if mode == "GRU":
        reset, update, _ = np.split(sigmoid(own + kept), 3)
        return (update * state[0] + (1 - update) * np.tanh(np.split(own, 3)[2] + reset * np.split(kept, 3)[2]),)
    return (np.tanh(own + kept) if mode == "RNN_TANH" else (own + kept).clip(0),)


def bidirectional_rnn(mode, x, states, weights, lengths):
    finals, half = np.array(states), len(weights) // 2
    for layer in range(half // 4):
        outputs = np.zeros((*x.shape[:2], 2, finals.shape[-1]))
        for way, row in product((0, 1), range(len(lengths))):
            at = 2 * layer + way
            own = (*weights[2 * at : 2 * at + 2], *weights[half + 2 * at : half + 2 * at + 2])
            for time in range(lengths[row])[:: -1 if way else 1]:
                finals[:, at, row] = _cell(mode, x[time, row], finals[:, at, row], *own)
                outputs[time, row, way] = finals[0, at, row]
        x = outputs.reshape(*x.shape[:2], -1)
    return [x, None, *finals]
