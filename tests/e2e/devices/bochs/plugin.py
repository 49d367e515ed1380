"""A pytest plugin, under which this machine seems to be `BOCHS_TARGET`. What it cannot run goes to `BOCHS_SOCKET`."""

import json
import os
import socket
import weakref
from pathlib import Path

import numpy as np
import pytest

from opforge import loader
from ops import plugins
from workers.verification.buffers import POISON, Layout

REAL_FLAGS = plugins._cpu_flags()
native_context, native_load = loader.Context, loader._load


class EmulatedContext:
    """`loader.Context`, through the orders of `runner.c`."""

    def __init__(self, path, name, threads, weights=None):
        manifest = json.loads(path.with_name("manifest.json").read_bytes())
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(os.environ["BOCHS_SOCKET"])
            self._stream = connection.makefile("rwb")
        self.destroy = weakref.finalize(self, self._stream.close)
        for file in filter(None, (path, weights)):
            self._stream.write(f"{file.stat().st_size} {file.name}\n".encode() + file.read_bytes())
        self._stream.write(f"0 -\n./{path.name} {name} {threads} {os.environ.get('OPFORGE_VARIANT') or '-'}\n".encode())
        self._receive(8)
        self._shapes = [port["shape"] for port in manifest["outputs"]]
        counts = [len(manifest.get(key) or ()) for key in ("inputs", "outputs", "dims")]
        self._send(*counts, *map(len, self._shapes))

    def _send(self, *numbers):
        self._stream.write(np.array(numbers, "int64").tobytes())

    def _receive(self, count):
        self._stream.flush()
        if len(received := self._stream.read(count)) != count:
            raise RuntimeError(f"the guest ended with {received[-200:]}")
        return received

    def _status(self):
        status, *self._shapes = (np.frombuffer(self._receive(8 * n), "int64") for n in (1, *map(len, self._shapes)))
        return int(status[0])

    def bind(self, inputs, outputs):
        arrays = [*inputs, *outputs]
        layout = Layout([x.dtype.name for x in arrays], [x.shape for x in arrays])

        def run():
            block = np.full(layout.size, POISON, "uint8")
            for place, array in zip(layout.arrays(block), arrays, strict=True):
                place[...] = array
            self._send(layout.size, *(start for start, _ in layout.spans))
            self._stream.write(block)
            after = np.frombuffer(self._receive(layout.size), "uint8")
            for start, end in layout.spans[len(inputs) :]:
                block[start:end] = after[start:end]
            assert (block == after).all(), "the library wrote outside its outputs"
            for place, array in zip(layout.arrays(block)[len(inputs) :], outputs, strict=True):
                array[...] = place
            return self._status()

        return run

    def set_dims(self, sizes):
        self._send(0, *sizes)
        return self._status()

    def set_seed(self, seed):
        if seed:
            pytest.skip("the runner's seed is always 0")

    def reset(self):
        self._send(-1)

    def output_shape(self, position, rank):
        return list(map(int, self._shapes[position]))


def load(path, copy):
    """The path of a library that needs the emulator."""
    manifest = json.loads(path.with_name("manifest.json").read_bytes())
    name = os.environ.get("OPFORGE_VARIANT", manifest["variants"][0]) if "variants" in manifest else manifest["target"]
    target = plugins.load_registry().targets.get(name.partition("+")[0])
    is_emulated = target and target.machine == "x86_64" and target.cpu_flags - REAL_FLAGS
    return path if is_emulated else native_load(path, copy)


def context(library, *arguments):
    if isinstance(library, Path):
        return EmulatedContext(library, *arguments)
    try:
        return native_context(library, *arguments)
    except MemoryError:
        pytest.skip("it needs the library in this process, as for a profile")


def install():
    target = plugins.load_registry().target(os.environ["BOCHS_TARGET"])
    plugins._cpu_flags = lambda: REAL_FLAGS | target.cpu_flags | {"avx_vnni"}
    plugins.host_target = lambda _: target.name
    loader._load, loader.Context = load, context


# Test modules read the host's target when they are imported.
install()
