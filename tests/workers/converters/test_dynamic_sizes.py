"""Mappings that write other nodes for a dynamic size give what they give for each static one."""

import numpy as np
import pytest

from tests.support.building import values
from tests.support.formats import tensorflow_files as tf

POOLS = [
    f"{method} kernel_size: {kernel} stride: {stride} pad: {pad} {more}"
    for method in ("pool: MAX", "pool: AVE")
    for kernel, stride, pad, more in [
        (2, 2, 0, ""),
        (3, 2, 1, ""),
        (2, 2, 1, ""),
        (3, 3, 2, ""),
        (3, 2, 1, "round_mode: FLOOR"),
    ]
]
LAYERS = [
    *(f'type: "Pooling" bottom: "x" pooling_param {{ {fields} }}' for fields in POOLS),
    'type: "Pooling" bottom: "x" top: "values" pooling_param { kernel_size: 3 stride: 2 }',
    'type: "Crop" bottom: "x" bottom: "y0" crop_param { offset: 1 }',
    'type: "Interp" bottom: "x" interp_param { zoom_factor: 3 shrink_factor: 2 pad_end: -1 }',
    'type: "Interp" bottom: "y0" bottom: "x"',
    'type: "ArgMax" bottom: "x" argmax_param { axis: 3 top_k: 2 }',
]
DIMS = {"h": {"min": 3, "max": 9}, "w": {"min": 3, "max": 12}}


@pytest.mark.parametrize("to", ["native", "onnx", "openvino"])
def test_caffe_layers(forge, to):
    layers = "".join(f'layer {{ name: "l{at}" {each} top: "y{at}" }}\n' for at, each in enumerate(LAYERS))
    files = {"net.prototxt": f'input: "x" input_shape {{ dim: [1, 2, 5, 5] }}\n{layers}'.encode()}
    outputs = [f"y{at}" for at in range(len(LAYERS))]
    built = forge.files(files, to=to, inputs=[{"name": "x", "shape": [1, 2, "h", "w"]}], dims=DIMS, outputs=outputs)
    for x in (values((1, 2, *sides)) for sides in ((3, 4), (5, 12), (7, 8), (9, 6))):
        static = forge.mapped(files, x, inputs=[{"name": "x", "shape": x.shape}], outputs=outputs)
        for got, want, layer in zip(built(x), static, LAYERS, strict=True):
            np.testing.assert_allclose(got, want, 1e-5, 1e-5, err_msg=layer, strict=True)


def test_a_transposed_convolution_keeps_the_size_that_its_file_states(forge):
    constants = tf.const("size", np.int32([1, 18, 24, 1])), tf.const("w", values((3, 3, 1, 2)))
    node = tf.node("y Conv2DBackpropInput size w x", strides=[1, 2, 2, 1], padding="SAME")
    files = tf.frozen(tf.placeholder("x", [1, None, None, 2]), *constants, node)
    built = forge.files(files, inputs=[{"name": "x", "shape": [1, "h", "w", 2]}], dims=DIMS)
    x = values((1, 9, 12, 2))
    np.testing.assert_allclose(built(x), forge.mapped(files, x, inputs=[{"name": "x", "shape": x.shape}]), 1e-5, 1e-5)
    with pytest.raises(ValueError, match="cannot run with h = 3"):
        built(x[:, :3])
