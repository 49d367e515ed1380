"""What convolutions and pools share: the layout of their tensors and attributes, and their padding."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ops.library.onnx import unsupported
from workers.converters.common.attributes import Ints
from workers.converters.tensorflow.operands import malformed, moved
from workers.graph.builder import GraphBuilder, Value


def is_channels_last(data_format: str) -> bool:
    if data_format not in ("NHWC", "NDHWC", "NCHW", "NCDHW"):
        raise unsupported(f'the data_format "{data_format}"')
    return data_format.endswith("C")


def channels_first(g: GraphBuilder, x: Value, data_format: str = "NHWC") -> Value:
    """A tensor of this format, as ONNX wants it."""
    return moved(g, x, -1, 1) if is_channels_last(data_format) else x


def in_format(g: GraphBuilder, x: Value, data_format: str = "NHWC") -> Value:
    """The inverse of `channels_first`."""
    return moved(g, x, 1, -1) if is_channels_last(data_format) else x


def spatial(entries: Sequence[Any], data_format: str) -> list[Any]:
    return list(entries[1:-1] if is_channels_last(data_format) else entries[2:])


def spatial_steps(steps: Ints, data_format: str, role: str) -> list[int]:
    """Strides, dilations or a window's sizes, which TensorFlow gives for the batch and the channels too."""
    if min(steps) < 1:
        raise malformed(f'its "{role}" has an entry below 1')
    if steps[0] != 1 or steps[-1 if is_channels_last(data_format) else 1] != 1:
        raise unsupported(f'"{role}" across the batch or the channels')
    return spatial(steps, data_format)


def spatial_pads(explicit_paddings: Ints, data_format: str) -> list[int]:
    """In ONNX's order: every start, then every end."""
    pads = [*spatial(explicit_paddings[::2], data_format), *spatial(explicit_paddings[1::2], data_format)]
    if sum(pads) != sum(explicit_paddings):
        raise unsupported("padding of the batch or the channels")
    return pads


class Window(NamedTuple):
    """How a kernel slides along the spatial axes. `padding` is SAME, VALID, or EXPLICIT for ONNX's `pads`."""

    strides: Ints
    dilations: Ints
    padding: str
    pads: Ints = ()


def window_of(
    *, strides: Ints, padding: str, explicit_paddings: Ints = (), data_format: str = "NHWC", dilations: Ints = ()
) -> Window:
    steps = spatial_steps(strides, data_format, "strides")
    spacing = spatial_steps(dilations or [1] * len(strides), data_format, "dilations")
    return Window(steps, spacing, padding, spatial_pads(explicit_paddings, data_format))


def spans_of(kernel: Ints, dilations: Ints) -> list[int]:
    return [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]


def fixed_pads(x: Value, spans: Ints, strides: Ints, padding: str) -> list[int]:
    """ONNX's `pads` for SAME or VALID windows over a tensor with its channels first."""
    if padding not in ("SAME", "VALID"):
        raise unsupported(f'the padding "{padding}"')
    totals = [0] * len(spans)
    for axis, (span, stride) in enumerate(zip(spans, strides, strict=True)):
        if padding == "SAME" and span > 1:
            last_step = 1 if stride == 1 else x.dim(axis + 2) % stride or stride
            totals[axis] = max(span - last_step, 0)
    return [total // 2 for total in totals] + [total - total // 2 for total in totals]


def padding_attrs(x: Value, kernel: Ints, window: Window) -> dict[str, Any]:
    """`pads`, or `auto_pad` where they depend on a dynamic size."""
    strides, dilations, padding, explicit_pads = window
    if padding == "EXPLICIT":
        return {"pads": explicit_pads}
    is_open = any(size is None and stride > 1 for size, stride in zip(x.dims[2:], strides, strict=True))
    # Runtimes disagree on `auto_pad` with dilations, and with gaps between the windows.
    is_plain = max(dilations) == 1 and all(size >= stride for size, stride in zip(kernel, strides, strict=True))
    if padding == "SAME" and is_open and is_plain:
        return {"auto_pad": "SAME_UPPER"}
    return {"pads": fixed_pads(x, spans_of(kernel, dilations), strides, padding)}
