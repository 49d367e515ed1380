"""Requests to a running service."""

import io
import json
import zipfile

from opforge.loader import Bundle
from tests.support.building import parse_model

ZIP = {"Accept": "application/zip"}


def unpack(content, folder):
    zipfile.ZipFile(io.BytesIO(content)).extractall(folder)
    return Bundle(folder)


def dense(columns=8):
    return parse_model("g (float[N,400] x) => (y) { m = MatMul(x, w) y = Relu(m) }", w=(400, columns))


def convert(server, content, file="net.onnx", **options):
    options = {"inputs": [{"name": "x", "shape": [2, 400]}]} | options
    return server.http.post(
        "/convert?wait=120", files=[("files", (file, content))], data={"options": json.dumps(options)}
    )


def new_token(server, *scopes, **fields):
    return server.http.post("/tokens", json={"name": "ci", "scopes": scopes, **fields}).json()
