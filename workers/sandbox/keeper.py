"""The warm server of pipelines. It forks a warden for each, which forks and watches that pipeline's child.

Its standard input is a socket. Each message is a scratch folder's path with three descriptors: the warden's line, and
the two pipes of the child. The warden writes the child's exit status to its line, and ends the child if that closes.
"""

import gc
import os
import signal
import socket
import sys
import traceback
from contextlib import suppress
from pathlib import Path

from opforge.specs import Limits
from ops.plugins import host_target
from workers.build import Builder
from workers.pipelines.messages import MAX_LINE_BYTES
from workers.sandbox.confinement import Confinement
from workers.sandbox.forking import adopt_orphans, run_watched
from workers.sandbox.scratch import Scratch
from workers.sandbox.usage import Allowance
from workers.sandbox.warm_child import WarmChild


def _ward(child: WarmChild, scratch: Scratch, line: int, orders: int, replies: int) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    adopt_orphans()
    status = run_watched(lambda: child.serve(scratch, orders, replies), scratch, child.allowance, line, line)
    with suppress(OSError):
        os.write(line, b"%d" % status)


def main(data_folder: str, limits: str) -> None:
    control = socket.socket(fileno=os.dup(0))
    with Path(os.devnull).open("rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    # It links nothing, so its linker's cache is never made.
    builder = Builder(Path("zig-cache"), Limits.model_validate_json(limits))
    allowance = Allowance.of(builder.limits)
    child = WarmChild(builder, allowance, Confinement(Path(data_folder), allowance))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps the wardens.
    gc.freeze()
    with suppress(ConnectionError):
        control.send(host_target(builder.registry).encode())
        while (message := socket.recv_fds(control, MAX_LINE_BYTES, 3))[0]:
            folder, descriptors = Path(os.fsdecode(message[0])), message[1]
            if os.fork() == 0:
                try:
                    control.close()
                    _ward(child, Scratch(folder), *descriptors)
                except BaseException:
                    traceback.print_exc()
                finally:
                    os._exit(0)
            for descriptor in descriptors:
                os.close(descriptor)


if __name__ == "__main__":
    main(*sys.argv[1:])
