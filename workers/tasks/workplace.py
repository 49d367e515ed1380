"""What the builds of one worker share."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from sqlalchemy import Engine

from service.settings import Settings
from service.stopping import Stop
from service.store.errors import STORAGE_FAULTS, is_out_of_space
from workers.sandbox.client import ForkServer

# How long a build's result waits for the database to come back.
PATIENCE_SECONDS = 300
RETRY_SECONDS = 0.5

Result = TypeVar("Result")


@dataclass(frozen=True)
class Workplace:
    name: str
    settings: Settings
    engine: Engine
    folder: Path
    plugins: frozenset[str]
    stop: Stop
    fork_server: ForkServer

    def patiently(self, work: Callable[[], Result], even_if_full: bool = False) -> Result:
        """Try again and again while the database or the object store is away."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            try:
                return work()
            except STORAGE_FAULTS as error:
                if time.monotonic() > deadline or self.stop.is_due or (is_out_of_space(error) and not even_if_full):
                    raise
            time.sleep(RETRY_SECONDS)
