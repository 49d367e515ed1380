"""What NumPy makes of the definitions of TensorFlow's larger ops."""

import numpy as np

from tests.support.formats.tflite_cases import sigmoid, windows


def conv(x, filters, strides=(1, 1), padding="SAME", dilations=None):
    """With filters [*kernel, in / groups, out]."""
    taps = windows(x, filters.shape[:-2], strides, padding, dilations)
    count, axes = x.shape[-1] // filters.shape[-2], list(range(filters.ndim - 2))
    groups = zip(np.split(taps, count, -1), np.split(filters, count, -1), strict=True)
    return np.concatenate([np.tensordot(part, weights, ([*axes, -1], [*axes, -2])) for part, weights in groups], -1)


def adjoint(linear, shape, y):
    """The gradient of a linear function, which is what defines a transposed convolution."""
    basis = np.eye(np.prod(shape)).reshape(-1, *shape)
    return np.reshape([(linear(each) * y).sum() for each in basis], shape)


def lrn(x, radius, bias, alpha, beta):
    sums = [np.square(x[..., max(at - radius, 0) : at + radius + 1]).sum(-1) for at in range(x.shape[-1])]
    return x / (bias + alpha * np.stack(sums, -1)) ** beta


def lstm_step(x, cell, hidden, matrix, bias, peepholes=(0, 0, 0), forget_bias=0.0, clip=np.inf, order="icfo"):
    gates = dict(zip(order, np.split(np.hstack([x, hidden]) @ matrix + bias, 4, 1), strict=True))
    admit, keep = sigmoid(gates["i"] + cell * peepholes[0]), sigmoid(gates["f"] + forget_bias + cell * peepholes[1])
    cell = np.clip(admit * np.tanh(gates["c"]) + keep * cell, -clip, clip)
    emit = sigmoid(gates["o"] + cell * peepholes[2])
    return [admit, cell, keep, emit, np.tanh(gates["c"]), np.tanh(cell), emit * np.tanh(cell)]


def lstm(sequence, cell, hidden, *weights, **options):
    steps = []
    for x in sequence:
        steps.append(lstm_step(x, cell, hidden, *weights, **options))
        cell, hidden = steps[-1][1], steps[-1][-1]
    return [np.stack(each) for each in zip(*steps, strict=True)]


def gru_step(x, hidden, gate_matrix, matrix, gate_bias, bias):
    reset, update = np.split(sigmoid(np.hstack([x, hidden]) @ gate_matrix + gate_bias), 2, 1)
    candidate = np.tanh(np.hstack([x, hidden * reset]) @ matrix + bias)
    return [reset, update, candidate, update * hidden + (1 - update) * candidate]


def _overlap(a, b):
    a, b = np.sort(a.reshape(2, 2), 0), np.sort(b.reshape(2, 2), 0)
    shared = np.maximum(np.minimum(a[1], b[1]) - np.maximum(a[0], b[0]), 0).prod()
    return shared and shared / ((a[1] - a[0]).prod() + (b[1] - b[0]).prod() - shared)


def suppress(boxes, scores, limit, overlap, least=-np.inf, sigma=0.0):
    """The indices and scores that greedy, or else soft, suppression keeps."""
    left, indices, kept = dict(enumerate(scores.tolist())), [], []
    while len(indices) < limit and (left := {index: score for index, score in left.items() if score > least}):
        indices.append(max(left, key=left.get))
        kept.append(left.pop(indices[-1]))
        shares = {index: _overlap(boxes[index], boxes[indices[-1]]) for index in left}
        if sigma:
            left = {index: score * np.exp(-0.5 * shares[index] ** 2 / sigma) for index, score in left.items()}
        else:
            left = {index: score for index, score in left.items() if shares[index] <= overlap}
    return np.int32(indices), np.float32(kept)


def padded(x, length):
    return np.pad(x[:length], [(0, max(length - len(x), 0))] + [(0, 0)] * (x.ndim - 1))


def suppress_by_class(boxes, scores, per_class, total, overlap, least):
    images = []
    for corners, table in zip(boxes, scores, strict=True):
        rows = []
        for label, column in enumerate(table.T):
            own = corners[:, label % corners.shape[1]]
            rows += [(*own[at], column[at], label) for at in suppress(own, column, per_class, overlap, least)[0]]
        images.append(np.reshape(sorted(rows, key=lambda row: -row[4])[:total], (-1, 6)))
    rows = np.stack([padded(each, total) for each in images])
    return [rows[..., :4], rows[..., 4], rows[..., 5], np.int32(list(map(len, images)))]


def spectrogram(audio, window, stride, length):
    frames = np.lib.stride_tricks.sliding_window_view(audio.T, window, -1)[:, ::stride]
    return np.abs(np.fft.rfft(frames * np.sin(np.pi * np.arange(window) / window) ** 2, length))


def cepstrum(power, rate, lower, upper, bands, count):
    """The first bin above `lower` is left out if it is within half a bin of it."""
    hertz = np.linspace(0, rate / 2, power.shape[-1])
    mels, centres = np.log1p(hertz / 700), np.linspace(np.log1p(lower / 700), np.log1p(upper / 700), bands + 2)
    triangles = [
        np.interp(mels, centres[at : at + 3], [0, 1, 0]) * (hertz > lower + hertz[1] / 2) for at in range(bands)
    ]
    energies = np.log(np.sqrt(power) @ np.transpose(triangles))
    cosines = [[np.cos(np.pi * k * (2 * n + 1) / (2 * bands)) for k in range(count)] for n in range(bands)]
    return energies @ cosines * np.sqrt(2 / bands)
