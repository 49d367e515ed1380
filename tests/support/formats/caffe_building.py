"""Write small Caffe models. The caffemodel is encoded by hand, so that the reader's field numbers are tested too."""

from dataclasses import dataclass

import numpy as np


def varint(number):
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + varint(number // 128)


def field(number, value):
    if isinstance(value, int):
        return varint(number * 8) + varint(value)
    return varint(number * 8 + 2) + varint(len(value)) + value


def shape_field(shape):
    return field(7, field(1, b"".join(map(varint, shape))))


def blob(array):
    """Bytes are a blob that is encoded already."""
    return array if isinstance(array, bytes) else shape_field(array.shape) + field(5, array.astype("<f4").tobytes())


def caffemodel(*layers, old=False):
    """Each layer is its name and then its blobs."""
    layer_field, name_field, blob_field = (2, 4, 6) if old else (100, 1, 7)
    encoded = (
        field(name_field, name.encode()) + b"".join(field(blob_field, blob(each)) for each in blobs)
        for name, *blobs in layers
    )
    return field(1, b"net") + b"".join(field(layer_field, each) for each in encoded)


def shape_text(shape):
    return f"shape {{ {' '.join(f'dim: {size}' for size in shape)} }}"


def layer(name, kind, bottoms, tops, text=""):
    blobs = [f'bottom: "{each}"' for each in bottoms.split()] + [f'top: "{each}"' for each in tops.split()]
    return f'layer {{\n  name: "{name}"\n  type: "{kind}"\n  {" ".join(blobs)}\n  {text}\n}}\n'


def input_layer(name, shape):
    return layer(name, "Input", "", name, f"input_param {{ {shape_text(shape)} }}")


def files(prototxt, weights=None):
    return {"net.prototxt": prototxt.encode()} | ({"net.caffemodel": weights} if weights else {})


@dataclass
class Row:
    """One layer. `want` gives its tops from its bottoms and then its blobs."""

    kind: str
    text: str
    bottoms: list
    want: object
    blobs: tuple = ()

    def tops(self):
        tops = self.want(*(np.asarray(each, "float64") for each in (*self.bottoms, *self.blobs)))
        return [np.asarray(each, "float32") for each in (tops if isinstance(tops, list) else [tops])]

    def __str__(self):
        return f"{self.kind} {self.text.partition('{')[2].strip(' }')}"[:90]


def net_of(rows):
    """The files of a net with these layers side by side, and the names of its outputs."""
    prototxt, outputs = "", []
    for number, row in enumerate(rows):
        bottoms = [f"x{number}_{at}" for at in range(len(row.bottoms))]
        tops = [f"y{number}_{at}" for at in range(len(row.tops()))]
        prototxt += "".join(input_layer(name, array.shape) for name, array in zip(bottoms, row.bottoms, strict=True))
        prototxt += layer(f"layer{number}", row.kind, " ".join(bottoms), " ".join(tops), row.text)
        outputs += tops
    weights = caffemodel(*((f"layer{number}", *row.blobs) for number, row in enumerate(rows)))
    return files(prototxt, weights), outputs


def check_rows(forge, rows, to="onnx"):
    sent, outputs = net_of(rows)
    got = forge.files(sent, to=to, outputs=outputs, verify=False)(*(each for row in rows for each in row.bottoms))
    wanted = [(row, top) for row in rows for top in row.tops()]
    for ours, (row, want) in zip(got if len(outputs) > 1 else [got], wanted, strict=True):
        np.testing.assert_allclose(ours, want, rtol=1e-4, atol=2e-5, err_msg=str(row), strict=True)
