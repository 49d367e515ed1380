"""A mix of requests, each with a check of its result against NumPy."""

import io
import json
import random
import tempfile
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from opforge.loader import Bundle
from ops.onnx_runtime import open_session

OPS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "exp": np.exp,
    "sqrt": np.sqrt,
    "log1p": np.log1p,
    "cumprod": np.cumprod,
}


@dataclass(frozen=True, eq=False)
class Request:
    path: str
    # The keywords of an httpx request.
    body: dict[str, Any]
    size: int
    # None if its job must fail on its input.
    expected: Callable[[np.ndarray], np.ndarray] | None

    def is_right(self, bundle: bytes) -> bool:
        assert self.expected is not None
        x = np.random.default_rng(self.size).uniform(0.9, 1.1, self.size).astype("float32")
        with tempfile.TemporaryDirectory() as folder:
            zipfile.ZipFile(io.BytesIO(bundle)).extractall(folder)
            if (model := Path(folder, "model.onnx")).exists():
                (y,) = open_session(model).run(None, {"x": x})
            else:
                with Bundle(folder, threads=1) as library:
                    (y,) = library(x)
        return y.shape == x.shape and np.allclose(y, self.expected(x.astype("float64")), 1e-4, 1e-6)


def _op(size: int) -> Request:
    op = list(OPS)[size % len(OPS)]
    return Request("/compile", {"json": {"op": op, "inputs": [{"shape": [size]}]}}, size, OPS[op])


def _conversion(size: int, is_cut_short: bool = False) -> Request:
    weights = np.random.default_rng(size).standard_normal(size).astype("float32")
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : 21]> g (float[{size}] x) => (y) {{ m = Mul(x, w) y = Relu(m) }}'
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    content = model.SerializeToString()
    body = {
        "files": {"files": ("net.onnx", content[: len(content) // 2] if is_cut_short else content)},
        "data": {"options": json.dumps({"to": "native" if size % 2 else "onnx"})},
    }
    return Request("/convert", body, size, None if is_cut_short else lambda x: np.maximum(x * weights, 0))


def mixed(count: int, chance: random.Random) -> list[Request]:
    """40% ops, 15% conversions, 5% broken models, and 40% repeats, which meet a running job or the cache."""
    sizes = range(100, 100 + count)
    distinct = [*map(_op, sizes[: count * 40 // 100]), *map(_conversion, sizes[: count * 15 // 100])]
    distinct += [_conversion(size, is_cut_short=True) for size in sizes[: count * 5 // 100]]
    chance.shuffle(distinct)
    requests = list(distinct)
    while len(requests) < count:
        place = chance.randrange(len(requests))
        requests.insert(place + chance.choice([1, 50]), requests[place])
    return requests
