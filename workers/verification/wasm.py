"""Run a WebAssembly module in Wasmtime."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import wasmtime

from opforge.manifest import Manifest
from opforge.specs import MAX_DIMS
from ops.ir.storage import ALIGNMENT, aligned
from workers.verification.buffers import Layout, Reply, guarding, output_ranks
from workers.verification.verdict import NotRun, Run

PAGE_BYTES = 2**16


@contextmanager
def in_wasmtime(folder: Path, manifest: Manifest) -> Iterator[Run]:
    config, name, ports = wasmtime.Config(), manifest.name, len(manifest.inputs) + len(manifest.outputs)
    # It would need a memfd, which the sandbox does not give.
    config.memory_init_cow = False
    with wasmtime.Store(engine := wasmtime.Engine(config)) as store:
        module = wasmtime.Module.from_file(engine, folder / str(manifest.library))
        exports: Any = wasmtime.Instance(store, module, []).exports(store)
        memory = exports["memory"]

        def call(function: str, *arguments: int) -> int:
            try:
                return int(exports[function](store, *arguments)) % 2**32
            except wasmtime.Trap as trap:
                raise RuntimeError(f"the module trapped: {trap}") from None

        def at(address: int, dtype: str, count: int) -> np.ndarray:
            return np.frombuffer(memory.get_buffer_ptr(store), dtype, count, address)

        def allocated(size: int) -> int:
            if not (address := call("malloc", size)):
                raise NotRun("Wasmtime's memory ran out")
            return address

        def reply(status: int) -> Reply:
            ranks = enumerate(output_ranks(manifest))
            return status, [
                at(call(f"{name}_output_shape", context, index), "int64", rank).tolist() for index, rank in ranks
            ]

        def set_dims(dims: list[int]) -> Reply:
            at(sizes, "int64", len(dims))[:] = dims
            return reply(call(f"{name}_set_dims", context, sizes))

        def run_in_place(layout: Layout, block: np.ndarray) -> Reply:
            start = aligned(room := allocated(layout.size + ALIGNMENT))
            at(table, "uint32", ports)[:] = [start + offset for offset, _ in layout.spans]
            at(start, "uint8", block.size)[:] = block
            exports[f"{name}_set_seed"](store, context, 0)
            status = call(f"{name}_run", context, table, table + 4 * len(manifest.inputs))
            block[:] = at(start, "uint8", block.size)
            exports["free"](store, room)
            return reply(status)

        def with_weights(size: int) -> int:
            """In pages of their own, as the JavaScript loader has them."""
            start = memory.grow(store, -(-size // PAGE_BYTES)) * PAGE_BYTES
            with (folder / str(manifest.weights)).open("rb") as file:
                file.readinto(at(start, "uint8", size).data)
            return call(f"{name}_create_from_memory", 1, start, size, 0)

        if not (context := with_weights(size) if (size := manifest.weights_bytes) else call(f"{name}_create", 1)):
            raise NotRun("Wasmtime's memory ran out")
        table, sizes = allocated(4 * ports), allocated(8 * MAX_DIMS)
        yield guarding(manifest, set_dims, run_in_place, lambda: exports[f"{name}_reset"](store, context))
