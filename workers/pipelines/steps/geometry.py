"""Rectangles: that around a line of text, and how far boxes overlap."""

import math

import cv2
import numpy as np

# A line that is this much taller than wide runs downwards.
UPRIGHT_RATIO = 1.5


def corners_around(points: np.ndarray) -> np.ndarray:
    """Of the smallest rectangle, clockwise from its top left."""
    corners = sorted(cv2.boxPoints(cv2.minAreaRect(points)).tolist(), key=lambda corner: corner[0])
    left, right = (sorted(pair, key=lambda corner: corner[1]) for pair in (corners[:2], corners[2:]))
    return np.array([left[0], right[0], right[1], left[1]], "float32")


def sides_of(corners: np.ndarray) -> tuple[float, float]:
    """The width and height of a quadrilateral: the longer of each two sides that face each other."""
    top, right, bottom, left = map(math.dist, corners.tolist(), np.roll(corners, -1, axis=0).tolist())
    return max(top, bottom), max(left, right)


def upright_corners(width: float, height: float) -> np.ndarray:
    return np.array([[0, 0], [width, 0], [width, height], [0, height]], "float32")


def overlaps(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The intersection over union of each box with each other one. Boxes are rows of left, top, right and bottom."""
    a, b = boxes[:, np.newaxis, :4], others[np.newaxis, :, :4]
    shared = (np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])).clip(0).prod(-1)
    union = (a[..., 2:] - a[..., :2]).prod(-1) + (b[..., 2:] - b[..., :2]).prod(-1) - shared
    return np.divide(shared, union, out=np.zeros(shared.shape), where=union > 0)
