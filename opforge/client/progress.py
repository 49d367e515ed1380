"""What a client is doing, for whoever shows it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Progress:
    """`detail` is a model's or a file's name, a job's id or the cause of a delay. A transfer also counts its bytes."""

    stage: Literal["exporting", "uploading", "queued", "running", "downloading", "retrying"]
    detail: str
    done: int = 0
    total: int | None = None


Listener = Callable[[Progress], None]
