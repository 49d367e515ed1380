"""Inputs and plain definitions that several tests of ops use."""

import math

import numpy as np

from opforge.plugin import INTEGERS
from tests.support.building import values


def squared_difference(x, y):
    wide = "float32" if x.dtype == "float16" else x.dtype
    return np.square(x.astype(wide) - y.astype(wide)).astype(x.dtype)


def awkward(dtype):
    if dtype == "bool":
        return np.array([False, True] * 40)
    if dtype in INTEGERS:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        edges = [n for n in (low, low + 1, -7, -2, -1, 0, 1, 2, 3, 7, high - 1, high) if n >= low]
        return np.concatenate([np.array(edges, dtype), values(55, dtype)])
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.tiny / 2, info.tiny, 1e-3, 0.5, 1, 1.5, 2, 2.5, 3, 1000.5, 6e4]
    sizes += [2 / info.eps - 1, 0.5 / info.eps + 0.5, info.max, np.inf, np.nan]
    return np.concatenate([np.array(sizes, dtype), -np.array(sizes, dtype), values(31, dtype)])


def code_one_box(prior, target, variance, encodes, pixel):
    w, h = prior[2] - prior[0] + pixel, prior[3] - prior[1] + pixel
    x, y = prior[0] + w / 2, prior[1] + h / 2
    if encodes:
        sizes = (target[2] - target[0] + pixel) / w, (target[3] - target[1] + pixel) / h
        centre = ((target[0] + target[2]) / 2 - x) / w, ((target[1] + target[3]) / 2 - y) / h
        return np.array([*centre, *np.log(np.abs(sizes))]) / variance
    dx, dy, dw, dh = target * variance
    x, y, w, h = x + dx * w, y + dy * h, math.exp(dw) * w, math.exp(dh) * h
    return [x - w / 2, y - h / 2, x + w / 2 - pixel, y + h / 2 - pixel]
