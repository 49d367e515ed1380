"""What Caffe's layers compute, in plain loops."""

import math
from itertools import product

import numpy as np


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def taps(x, kernel, stride, pad, dilation):
    """For each place in the kernel, the padded input's values under it."""
    x = np.pad(x, [(0, 0), (0, 0), *((each, each) for each in pad)])
    for place in np.ndindex(*kernel):
        axes = zip(place, kernel, stride, dilation, x.shape[2:], strict=True)
        yield place, x[(..., *(slice(at * d, size - (k - 1 - at) * d, s) for at, k, s, d, size in axes))]


def convolve(x, w, bias=0, *, stride=(1, 1), pad=(0, 0), dilation=(1, 1), group=1):
    groups = [
        sum(
            np.einsum("nc...,oc->no...", v, filters[(..., *at)])
            for at, v in taps(part, w.shape[2:], stride, pad, dilation)
        )
        for part, filters in zip(np.split(x, group, 1), np.split(w, group), strict=True)
    ]
    return np.concatenate(groups, 1) + np.reshape(bias, [-1] + [1] * (x.ndim - 2))


def deconvolve(x, w, bias=0, *, stride, pad, dilation=1, group=1):
    sizes = [(size - 1) * stride + (k - 1) * dilation + 1 for size, k in zip(x.shape[2:], w.shape[2:], strict=True)]
    y = np.zeros((len(x), group, w.shape[1], *sizes))
    for n, c, i, j in np.ndindex(x.shape):
        for p, q in np.ndindex(w.shape[2:]):
            y[n, c * group // len(w), :, i * stride + p * dilation, j * stride + q * dilation] += (
                x[n, c, i, j] * w[c, :, p, q]
            )
    return y.reshape(len(x), -1, *sizes)[..., pad : sizes[0] - pad, pad : sizes[1] - pad] + np.reshape(bias, (-1, 1, 1))


def pool(x, method, kernel, stride, pad=(0, 0), rounding=math.ceil):
    spans = []
    for size, k, s, p in zip(x.shape[2:], kernel, stride, pad, strict=True):
        starts = [at * s - p for at in range(rounding((size + 2 * p - k) / s) + 1)]
        spans.append([(start, min(start + k, size + p)) for start in starts if start < size or not any(pad)])
    y = np.zeros((*x.shape[:2], *map(len, spans)))
    for n, c, i, j in np.ndindex(y.shape):
        (top, bottom), (left, right) = spans[0][i], spans[1][j]
        window = x[n, c, max(top, 0) : bottom, max(left, 0) : right]
        if method == "AVE":
            y[n, c, i, j] = window.sum() / ((bottom - top) * (right - left))
        elif method == "MASK":
            y[n, c, i, j] = x[n, c].ravel().tolist().index(window.max())
        else:
            y[n, c, i, j] = window.max(initial=np.finfo("float32").min)
    return y


def pyramid(x, method, height):
    levels = []
    for level in range(height):
        kernel = [math.ceil(size / 2**level) for size in x.shape[2:]]
        pad = [(k * 2**level - size + 1) // 2 for k, size in zip(kernel, x.shape[2:], strict=True)]
        levels.append(pool(x, method, kernel, kernel, pad).reshape(len(x), -1))
    return np.concatenate(levels, 1)


def normalised(x, axes, eps_inside=0.0, eps_outside=0.0):
    return (x - x.mean(axes, keepdims=True)) / (np.sqrt(x.var(axes, keepdims=True) + eps_inside) + eps_outside)


def across_channels(x, size, alpha, beta, k):
    sums = [(x[:, max(c - size // 2, 0) : c + size // 2 + 1] ** 2).sum(1) for c in range(x.shape[1])]
    return x / (k + alpha / size * np.stack(sums, 1)) ** beta


def best(x, axis, count):
    """Places, the later of equal values first."""
    return np.flip(np.argsort(x, axis, kind="stable"), axis).take(range(count), axis)


def bilinear(x, height, width):
    for axis, count in ((2, height), (3, width)):
        places = np.linspace(0, x.shape[axis] - 1, count)
        x = np.apply_along_axis(lambda line, at: np.interp(at, range(len(line)), line), axis, x, places)
    return x


def transformed(x, theta, rows, columns):
    y, (height, width) = np.zeros((*x.shape[:2], rows, columns)), x.shape[2:]
    for n, i, j in np.ndindex(len(x), rows, columns):
        place = [np.linspace(-1, 1, columns)[j], np.linspace(-1, 1, rows)[i], 1]
        column, row = (theta[n].reshape(2, 3) @ place + 1) * [width / 2, height / 2]
        if 0 <= column < width - 1 and 0 <= row < height - 1:
            y[n, :, i, j] = (
                x[n] @ (1 - abs(np.arange(width) - column)).clip(0) @ (1 - abs(np.arange(height) - row)).clip(0)
            )
    return y


def roi_pool(x, regions, rows, columns, scale):
    y = np.zeros((len(regions), x.shape[1], rows, columns))
    for r, i, j in np.ndindex(len(regions), rows, columns):
        left, top, right, bottom = (int(each * scale + 0.5) for each in regions[r, 1:])
        height, width = max(bottom - top + 1, 1) / rows, max(right - left + 1, 1) / columns
        band = x[int(regions[r, 0]), :, top + int(i * height) : top + math.ceil((i + 1) * height)]
        window = band[..., left + int(j * width) : left + math.ceil((j + 1) * width)]
        y[r, :, i, j] = window.max((1, 2)) if window.size else 0
    return y


def lstm(x, flags, from_input, bias, from_hidden, hidden=0, cell=0):
    outputs = []
    for step, flag in zip(x.reshape(*x.shape[:2], -1), flags[..., None], strict=True):
        hidden = np.broadcast_to(hidden * flag, (len(step), from_hidden.shape[1]))
        i, f, o, g = np.split(step @ from_input.T + bias + hidden @ from_hidden.T, 4, 1)
        cell = flag * sigmoid(f) * cell + sigmoid(i) * np.tanh(g)
        hidden = sigmoid(o) * np.tanh(cell)
        outputs.append(hidden)
    return [np.stack(outputs), hidden[None], cell[None]]


def rnn(x, flags, start, from_input, bias, from_hidden, to_output, output_bias):
    hidden, outputs = start[0], []
    for step, flag in zip(x, flags[..., None], strict=True):
        hidden = np.tanh(step @ from_input.T + bias + (hidden * flag) @ from_hidden.T)
        outputs.append(np.tanh(hidden @ to_output.T + output_bias))
    return [np.stack(outputs), hidden[None]]


def priors(grid, image, steps, offset, sizes, variance):
    """`grid`, `image`, `steps` and each of `sizes` are a height and a width."""
    boxes = [
        [
            ((place + offset) * step + side * length / 2) / extent
            for side in (-1, 1)
            for place, step, length, extent in ((j, steps[1], width, image[1]), (i, steps[0], height, image[0]))
        ]
        for i, j, (height, width) in product(range(grid[0]), range(grid[1]), sizes)
    ]
    return np.stack([boxes, np.broadcast_to(variance, np.shape(boxes))]).reshape(1, 2, -1)


def _decode(offset, prior, code):
    size = prior[2:] - prior[:2]
    if code != "CENTER_SIZE":
        return prior + offset * (np.tile(size, 2) if code == "CORNER_SIZE" else 1)
    centre, size = prior[:2] + size / 2 + offset[:2] * size, size * np.exp(offset[2:])
    return np.concatenate([centre - size / 2, centre + size / 2])


def _overlap(a, b):
    shared = (np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])).clip(0).prod()
    return shared and shared / ((a[2:] - a[:2]).prod() + (b[2:] - b[:2]).prod() - shared)


def detections(offsets, scores, table, *, code="CORNER", background=0, least=-np.inf, iou=0.3, **options):
    corners, variances = table.reshape(2, -1, 4)
    rows = []
    for image in range(len(scores)):
        by_class, shifts = scores[image].reshape(len(corners), -1).T, offsets[image].reshape(len(corners), -1, 4)
        found = []
        for label in set(range(len(by_class))) - {background}:
            kept = []
            for at in np.argsort(-by_class[label], kind="stable")[: options.get("top_k")]:
                shift = shifts[at, label % shifts.shape[1]] * (1 if options.get("encoded") else variances[at])
                box = _decode(shift, corners[at], code).clip(*options.get("bounds", (-np.inf, np.inf)))
                if by_class[label, at] > least and all(_overlap(box, other) <= iou for other in kept):
                    kept.append(box)
                    found.append([image, label, by_class[label, at], *box])
        rows += sorted(sorted(found, key=lambda row: -row[2])[: options.get("keep_top_k")], key=lambda row: row[1])
    return np.array([[rows or [[image] + [-1] * 6 for image in range(len(scores))]]])
