"""What names stored bytes, wherever they lie."""

import hashlib
import io
from dataclasses import dataclass
from typing import Any

from service.store.errors import TryLater

# The unit that is hashed, and so the least that a read fetches.
CHUNK_BYTES = 2**20


@dataclass(frozen=True)
class Content:
    sha256: str
    size: int

    @classmethod
    def of(cls, file: Any) -> "Content":
        file.seek(0)
        return cls(hashlib.file_digest(file, "sha256").hexdigest(), file.seek(0, io.SEEK_END))


class Damaged(TryLater):
    def __init__(self) -> None:
        super().__init__(503, "damaged", "the stored bytes do not match their hash; send the request again", 2)
