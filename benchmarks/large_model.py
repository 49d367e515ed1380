"""A model of 4.3 GB through the client and a service with the default settings. It needs 45 GB of free disk."""

import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

import opforge
from benchmarks import harness
from benchmarks.memory import status_bytes
from tests.support.running import Server, descendants

# The table is larger than the limit on a tensor, and the last layers lie past 2**31 and 2**32 bytes.
WORDS, WIDTH, LAYERS, TOKENS = 150_000, 2048, 23, 8
ROWS_A_WRITE = 4096
TOKEN = "the-large-models-admin-token"


def write_model(folder: Path) -> dict[str, np.ndarray]:
    """A table and residual layers, with external data. Gives the weights, mapped."""
    shapes, nodes = {"table": (WORDS, WIDTH)}, [helper.make_node("Gather", ["table", "ids"], ["x0"])]
    for n in range(LAYERS):
        shapes |= {f"up{n}": (WIDTH, 4 * WIDTH), f"down{n}": (4 * WIDTH, WIDTH)}
        nodes += [
            helper.make_node("MatMul", [f"x{n}", f"up{n}"], [f"a{n}"]),
            helper.make_node("Relu", [f"a{n}"], [f"b{n}"]),
            helper.make_node("MatMul", [f"b{n}", f"down{n}"], [f"c{n}"]),
            helper.make_node("Add", [f"x{n}", f"c{n}"], [f"x{n + 1}"]),
        ]
    random, tensors, offsets, data = np.random.default_rng(0), [], {}, folder / "large.onnx.data"
    with data.open("wb") as file:
        for name, (rows, columns) in shapes.items():
            offsets[name] = file.tell()
            for start in range(0, rows, ROWS_A_WRITE):
                file.write(((random.random((min(ROWS_A_WRITE, rows - start), columns), "float32") - 0.5) / 24).data)
            tensor = onnx.TensorProto(name=name, dims=shapes[name], data_type=onnx.TensorProto.FLOAT)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, value in {"location": data.name, "offset": offsets[name], "length": 4 * rows * columns}.items():
                tensor.external_data.add(key=key, value=str(value))
            tensors.append(tensor)
    ids = helper.make_tensor_value_info("ids", onnx.TensorProto.INT64, [TOKENS])
    states = helper.make_tensor_value_info(f"x{LAYERS}", onnx.TensorProto.FLOAT, [TOKENS, WIDTH])
    graph = helper.make_graph(nodes, "large", [ids], [states], tensors)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)]), folder / "large.onnx")
    return {name: np.memmap(data, "float32", "r", offsets[name], shape) for name, shape in shapes.items()}


@contextmanager
def _watched(step: str, server: Server) -> Iterator[None]:
    """Memory is what a sandbox counts: not the pages of mapped files, which the kernel can take back."""
    start, free = time.perf_counter(), shutil.disk_usage(server.home).free
    samples = list[tuple[int, int, int]]()

    def sample() -> None:
        with suppress(OSError):  # A process may end at any time.
            service = sum(
                status_bytes(pid, "RssAnon") for pid in (server.process.pid, *descendants(server.process.pid))
            )
            samples.append((service, status_bytes(os.getpid(), "RssAnon"), free - shutil.disk_usage(server.home).free))

    with harness.sampling(sample, 0.1):
        yield
    harness.print_row(
        step, f"{time.perf_counter() - start:.0f}", *(f"{max(each) / 1e9:.2f}" for each in zip(*samples, strict=True))
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as place:
        folder = Path(place)
        weights = write_model(folder)
        size = sum(each.nbytes for each in weights.values())
        columns = ("seconds", "the service's memory, GB", "the client's memory, GB", "more disk, GB")
        harness.print_header(f"A model of {size / 1e9:.2f} GB", "step", *columns)
        with (
            Server(folder / "home", OPFORGE_ADMIN_TOKEN=TOKEN) as server,
            opforge.Client(server.url, TOKEN) as client,
        ):
            with _watched("upload", server):
                job = client.submit_convert(folder / "large.onnx", {"verify": {"required": True}})
            with _watched("build, verify and store", server):
                job = client.wait(job)
            with _watched("download and unpack", server):
                client.unpack(job, folder / "net")
        ids = np.linspace(0, WORDS - 1, TOKENS).astype("int64")
        x = weights.pop("table")[ids]
        for up, down in list(pairwise(weights.values()))[::2]:
            x = x + np.maximum(x @ up, 0) @ down
        with opforge.load(folder / "net") as net:
            np.testing.assert_allclose(net(ids)[0], x, rtol=0, atol=1e-4 * np.abs(x).max())
