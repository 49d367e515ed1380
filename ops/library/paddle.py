"""Paddle's box ops. Boxes are (left, top, right, bottom); codes are (x, y, width, height) against a prior box."""

import math
from typing import Any, Literal

import numpy as np
from tvm import te

from opforge.errors import invalid
from ops.ir.dimensions import minimum
from ops.library import computes, extern, tensors
from ops.library.computes import Indices, PrimExpr, compute, dtype_of, elementwise, number, primitive, shape_of, widen
from ops.library.references import widened
from ops.registry import registry

ENCODE = "encode_center_size"


def _box_coder(
    prior_box: np.ndarray,
    target_box: np.ndarray,
    prior_box_var: np.ndarray | None = None,
    *,
    code_type: str,
    box_normalized: bool,
    axis: int,
    variance: list[float],
) -> np.ndarray:
    prior, target, pixel = widened(prior_box), widened(target_box), int(not box_normalized)
    scales = np.array(variance or [1] * 4, prior.dtype) if prior_box_var is None else widened(prior_box_var)
    scales = np.broadcast_to(scales, prior.shape)
    if code_type != ENCODE and axis == 1:
        prior, scales = prior[:, None], scales[:, None]
    size = prior[..., 2:] - prior[..., :2] + pixel
    centre = prior[..., :2] + size / 2
    if code_type == ENCODE:
        near, far = target[:, None, :2], target[:, None, 2:]
        shift, stretch = ((far + near) / 2 - centre) / size, np.log(abs((far - near + pixel) / size))
        return np.concatenate([shift, stretch], -1) / scales
    middle = scales[..., :2] * target[..., :2] * size + centre
    extent = np.exp(scales[..., 2:] * target[..., 2:]) * size
    return np.concatenate([middle - extent / 2, middle + extent / 2 - pixel], -1)


def _magnitude(*arrays: np.ndarray, **attrs: Any) -> np.ndarray:
    """A decoded edge is a centre less half a size, which may cancel; the opposite edge then shows their scale."""
    result = np.abs(_box_coder(*arrays, **attrs))
    return result if attrs["code_type"] == ENCODE else result + np.roll(result, 2, -1) + (not attrs["box_normalized"])


def _expect(tensor: te.Tensor, position: int, name: str, pattern: tuple[int | str, ...]) -> None:
    shape = shape_of(tensor)
    fits = len(shape) == len(pattern) and all(
        isinstance(p, str) or computes.fits([p], [n]) for p, n in zip(pattern, shape, strict=True)
    )
    if not fits:
        wanted = ", ".join(map(str, pattern))
        raise invalid("bad_shape", f"inputs[{position}].shape", f"{name} is {list(shape)}; here it must be [{wanted}]")


@registry.define("paddle.box_coder", reference=_box_coder, ulps=16, magnitude=_magnitude)
def box_coder(
    prior_box: te.Tensor,
    target_box: te.Tensor,
    prior_box_var: te.Tensor | None = None,
    *,
    code_type: Literal["encode_center_size", "decode_center_size"] = "encode_center_size",
    box_normalized: bool = True,
    axis: Literal[0, 1] = 0,
    variance: list[float] = [],  # noqa: B006 - never changed, and the default that /ops shows
) -> te.Tensor:
    """Encodes boxes [N, 4] against priors [M, 4] to [N, M, 4], or decodes such codes; `axis` 1 takes priors [N, 4]"""
    _expect(prior_box, 0, "prior_box", ("M", 4))
    priors = shape_of(prior_box)[0]
    encodes = code_type == ENCODE
    _expect(target_box, 1, "target_box", ("N", 4) if encodes else ("N", priors, 4) if axis == 0 else (priors, "M", 4))
    if prior_box_var is not None:
        _expect(prior_box_var, 2, "prior_box_var", (priors, 4))
    if variance and (len(variance) != 4 or prior_box_var is not None):
        raise invalid("bad_attr", "attrs.variance", "give four numbers here or a prior_box_var input, and not both")
    pixel = int(not box_normalized)

    def part(index: Indices, k: int) -> PrimExpr:
        row, column, _ = index
        prior, side = (row if axis == 1 and not encodes else column), k % 2
        size = primitive("add", widen(prior_box(prior, side + 2)) - widen(prior_box(prior, side)), pixel)
        centre = widen(prior_box(prior, side)) + size / 2

        def scale(at: int) -> PrimExpr:
            if prior_box_var is not None:
                return widen(prior_box_var(prior, at))
            return number(variance[at] if variance else 1, dtype_of(size))

        if encodes:
            near, far = widen(target_box(row, side)), widen(target_box(row, side + 2))
            offset = ((far + near) / 2 - centre) / size
            stretch = primitive("log", primitive("abs", primitive("add", far - near, pixel) / size))
            return primitive("divide", offset if k < 2 else stretch, scale(k))
        sides = (side, side + 2)
        shift, stretch = (primitive("multiply", scale(at), widen(target_box(row, column, at))) for at in sides)
        middle, extent = shift * size + centre, primitive("exp", stretch) * size
        return middle - extent / 2 if k < 2 else middle + extent / 2 - pixel

    shape = (shape_of(target_box)[0], priors, 4) if encodes else shape_of(target_box)
    return compute(shape, lambda i: computes.choose(i[2], range(4), lambda k: part(i, k)).astype(dtype_of(prior_box)))


def _pixel_overlaps(box: np.ndarray, others: np.ndarray) -> np.ndarray:
    def area(boxes: np.ndarray) -> np.ndarray:
        return np.where((boxes[..., 2:] < boxes[..., :2]).any(-1), 0, (boxes[..., 2:] - boxes[..., :2] + 1).prod(-1))

    are_apart = ((others[:, :2] > box[2:]) | (others[:, 2:] < box[:2])).any(-1)
    shared = (np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2]) + 1).prod(-1)
    return np.where(are_apart, 0, shared / (area(box) + area(others) - shared))


def _pixel_nms(
    boxes: np.ndarray, scores: np.ndarray, *, threshold: float, score_threshold: float, limit: int
) -> np.ndarray:
    """In float32 whatever it is given, since a ratio right at the threshold must fall as it does in Paddle."""
    boxes, kept = boxes.astype("float32"), np.zeros(scores.shape, bool)
    for *row, slot in np.argwhere(scores.astype("float32") > np.float32(score_threshold)):
        earlier = boxes[*row][kept[*row]]
        overlaps = _pixel_overlaps(boxes[*row, slot], earlier)
        kept[*row, slot] = len(earlier) != limit and (overlaps <= np.float32(threshold)).all()
    return kept


@registry.define("paddle.pixel_nms", dtypes=("float32",), reference=_pixel_nms)
def pixel_nms(
    boxes: te.Tensor, scores: te.Tensor, *, threshold: float = 0.3, score_threshold: float = 0.0, limit: int = -1
) -> te.Tensor:
    """Which boxes [..., K, 4] survive suppression, where they come best first and include their last pixel"""
    shape = shape_of(scores)
    if not shape:
        raise invalid("bad_shape", "inputs[1].shape", "scores is a scalar; give one for each box")
    _expect(boxes, 0, "boxes", (*shape, 4))
    rows, count = math.prod(shape[:-1]), shape[-1]
    takes_part = elementwise(lambda score: score > number(score_threshold, "float32"), scores)
    by_row = tensors.reshape(boxes, [rows, count, 4]), tensors.reshape(takes_part, [rows, count])
    overlap = compute([], lambda _: number(threshold, "float32"))
    kept = extern.suppress_pixels(*by_row, overlap, count if limit < 0 else minimum(limit, count))
    return tensors.reshape(kept, shape)
