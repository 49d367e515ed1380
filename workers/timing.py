"""How long each stage of a build takes."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

Stage = Literal["read", "compile", "link", "verify", "pack"]

# Of this process, which in the sandbox is one build.
seconds: dict[Stage, float] = {}

log = logging.getLogger(__name__)


@contextmanager
def stage(name: Stage) -> Iterator[None]:
    """Time a block, less the stages within it."""
    start, counted = time.monotonic(), sum(seconds.values())
    # The dashboard reads a job's stage from these lines.
    log.info("stage %s begins", name)
    try:
        yield
    finally:
        took = time.monotonic() - start - (sum(seconds.values()) - counted)
        seconds[name] = seconds.get(name, 0) + took
        log.info("stage %s: %.2f s", name, took)
