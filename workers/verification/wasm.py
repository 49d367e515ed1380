"""Run a WebAssembly module in Wasmtime."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import wasmtime

from opforge.manifest import Manifest
from ops.ir.storage import ALIGNMENT, aligned
from workers.verification.buffers import Layout
from workers.verification.verdict import NotRun, Run


@contextmanager
def in_wasmtime(folder: Path, manifest: Manifest) -> Iterator[Run]:
    config, layout = wasmtime.Config(), Layout(manifest)
    # It would need a memfd, which the sandbox does not give.
    config.memory_init_cow = False
    with wasmtime.Store(engine := wasmtime.Engine(config)) as store:
        module = wasmtime.Module.from_file(engine, folder / str(manifest.library))
        exports: Any = wasmtime.Instance(store, module, []).exports(store)
        memory = exports["memory"]

        def call(name: str, *arguments: int) -> int:
            try:
                return int(exports[name](store, *arguments)) % 2**32
            except wasmtime.Trap as trap:
                raise RuntimeError(f"the module trapped: {trap}") from None

        def at(address: int, dtype: str, count: int) -> np.ndarray:
            return np.frombuffer(memory.get_buffer_ptr(store), dtype, count, address)

        context = call(f"{manifest.name}_create", 1)
        table, room = call("malloc", 4 * len(layout.spans)), call("malloc", layout.size + ALIGNMENT)
        if not (context and table and room):
            raise NotRun("Wasmtime's memory ran out")
        start = aligned(room)
        at(table, "uint32", len(layout.spans))[:] = [start + offset for offset, _ in layout.spans]

        def run_in_place(block: np.ndarray) -> list[np.ndarray]:
            at(start, "uint8", block.size)[:] = block
            exports[f"{manifest.name}_set_seed"](store, context, 0)
            status = call(f"{manifest.name}_run", context, table, table + 4 * layout.input_count)
            block[:] = at(start, "uint8", block.size)
            shapes = [
                at(call(f"{manifest.name}_output_shape", context, index), "int64", rank).tolist()
                for index, rank in enumerate(layout.ranks)
            ]
            return layout.results(block, status, shapes)

        yield layout.guarding(run_in_place)
