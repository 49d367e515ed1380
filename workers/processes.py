"""Run a function in a forked process."""

import os
import traceback
from collections.abc import Callable


def fork(work: Callable[[], object]) -> int:
    """The child's id. It exits with 0, or with 1 if `work` raises, and never runs its parent's clean-up."""
    if pid := os.fork():
        return pid
    try:
        work()
        os._exit(0)
    finally:
        try:
            traceback.print_exc()
        finally:
            os._exit(1)
