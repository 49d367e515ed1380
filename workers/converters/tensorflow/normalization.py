"""Batch and local response normalization, and contrast."""

from workers.converters.tensorflow import maps
from workers.converters.tensorflow.operands import along
from workers.converters.tensorflow.windows import channels_first, in_format, is_channels_last
from workers.graph.builder import GraphBuilder, Value


@maps("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
def batch_norm(
    g: GraphBuilder,
    x: Value,
    scale: Value,
    offset: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 0.0001,
    exponential_avg_factor: float = 1.0,
    data_format: str = "NHWC",
    is_training: bool = True,
) -> list[Value]:
    """Layer and instance normalization are exported as the training form."""
    axis = x.rank - 1 if is_channels_last(data_format) else 1
    wide = g.cast(x, scale.dtype)

    def per_channel(values: Value) -> Value:
        return along(g, values, axis, x.rank)

    if not is_training:
        factor = scale / g.Sqrt(variance + epsilon)
        return [g.cast(wide * per_channel(factor) + per_channel(offset - mean * factor), x.dtype), mean, variance]

    others = [each for each in range(x.rank) if each != axis]
    batch_mean = g.ReduceMean(wide, others, keepdims=0)
    centred = wide - per_channel(batch_mean)
    batch_variance = g.ReduceMean(centred * centred, others, keepdims=0)
    y = centred * per_channel(scale / g.Sqrt(batch_variance + epsilon)) + per_channel(offset)
    count = g.cast(g.ReduceProd(g.Gather(g.Shape(x), others)), scale.dtype)
    statistics = [batch_mean, batch_variance * (count / g.Max(count - 1, 1))]
    if exponential_avg_factor != 1:
        pairs = zip((mean, variance), statistics, strict=True)
        statistics = [old + (new - old) * exponential_avg_factor for old, new in pairs]
    return [g.cast(y, x.dtype), *statistics]


@maps("BatchNormWithGlobalNormalization")
def global_batch_norm(
    g: GraphBuilder, x: Value, *per_channel: Value, variance_epsilon: float, scale_after_normalization: bool
) -> Value:
    mean, variance, offset, scale = per_channel
    scale = scale if scale_after_normalization else g.constant(1, x.dtype)
    return batch_norm(g, x, scale, offset, mean, variance, epsilon=variance_epsilon, is_training=False)[0]


@maps("AdjustContrastv2")
def adjust_contrast(g: GraphBuilder, images: Value, factor: Value) -> Value:
    mean = g.ReduceMean(images, [-3, -2])
    return (images - mean) * g.cast(factor, images.dtype) + mean


@maps("LRN")
def local_response_norm(
    g: GraphBuilder, x: Value, *, depth_radius: int = 5, bias: float = 1.0, alpha: float = 1.0, beta: float = 0.5
) -> Value:
    """ONNX divides alpha by the window's size, and TensorFlow does not."""
    size = 2 * depth_radius + 1
    return in_format(g, g.LRN(channels_first(g, x), size=size, alpha=alpha * size, beta=beta, bias=bias))
