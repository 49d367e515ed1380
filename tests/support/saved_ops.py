"""Requests for batches and saved ops."""

import json

from tests.support.building import values
from tests.support.formats import caffe_building as caffe


def batch(server, body, wait=120, **arguments):
    return server.http.post("/compile/batch", json=body, params={"wait": wait}, **arguments)


X = values((1, 4))


def scaling(node_type, factor):
    return f'@maps("caffe", "{node_type}")\ndef scale(x, *, by=1.0):\n    """Scales."""\n    return x * by * {factor}\n'


def convert(server, node_type, wait=120, source=None, **options):
    files = caffe.files(caffe.input_layer("x", X.shape) + caffe.layer("y", node_type, "x", "y"))
    parts = [("files", each) for each in (files | ({"mine.py": source} if source else {})).items()]
    form = {"options": json.dumps({"to": "onnx"} | options)}
    return server.http.post("/convert", params={"wait": wait}, files=parts, data=form).json()
