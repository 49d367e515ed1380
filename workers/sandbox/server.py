"""The warm server. It reads a scratch folder's path from each line, forks a build there, and prints how it ended.

Any line during a build stops that build. The end of the input stops the build and the server.
"""

import gc
import json
import os
import select
import signal
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from opforge.specs import Limits
from workers.build import Builder
from workers.compiler.toolchain import toolchain_hash
from workers.sandbox import child
from workers.sandbox.orders import Scratch


def _build_in_child(builder: Builder, scratch: Scratch, orders: BinaryIO, replies: BinaryIO) -> int:
    # The child holds one end, so the other becomes readable when it has ended.
    ended, held_by_child = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            os.setpgid(0, 0)
            replies.close()
            child.run(builder, scratch)
            os._exit(0)
        finally:
            traceback.print_exc()
            os._exit(1)
    os.close(held_by_child)
    with suppress(OSError):
        os.setpgid(pid, pid)
    select.select([ended, orders.fileno()], [], [])
    os.close(ended)
    # The whole group, as the build may have started a linker.
    with suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def main(zig_cache: str, limits: str) -> None:
    # What a plugin prints must not be taken for a reply.
    orders, replies = os.fdopen(0, "rb", buffering=0), os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)
    builder = Builder(Path(zig_cache), Limits.model_validate_json(limits))
    builder.warm_up()
    gc.freeze()  # A collection in a child would otherwise copy every page that holds an object.
    with suppress(BrokenPipeError):
        replies.write(f"{toolchain_hash()}\n".encode())
        for line in orders:
            if line.strip():
                replies.write(
                    f"{_build_in_child(builder, Scratch(Path(json.loads(line))), orders, replies)}\n".encode()
                )


if __name__ == "__main__":
    main(*sys.argv[1:])
