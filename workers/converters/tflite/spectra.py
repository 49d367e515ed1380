"""Complex tensors, which the audio front ends of speech models have between a Fourier transform and its magnitude."""

from workers.converters.tensorflow.complex_numbers import Complex
from workers.converters.tensorflow.operands import ints
from workers.converters.tensorflow.spectra import real_transform_2d
from workers.converters.tflite import maps
from workers.graph.builder import GraphBuilder, Value


@maps("RFFT2D")
def real_transform(g: GraphBuilder, x: Value, fft_length: Value) -> Complex:
    """Unlike TensorFlow's kernel, LiteRT's pads a short input with zeros."""
    lengths = ints(fft_length, "fft_length")
    if list(x.dims[-2:]) != lengths:
        missing = g.Max(lengths - g.Shape(x, start=-2), 0)
        x = g.Pad(x, g.Concat([0, 0], missing, axis=0), None, [x.rank - 2, x.rank - 1])
    return real_transform_2d(g, x, fft_length)


maps("COMPLEX64_CONSTANT")(lambda g, *, value: Complex(g.constant(value.real.copy()), g.constant(value.imag.copy())))
