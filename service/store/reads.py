"""The blobs and artifacts that this process reads. Noting them in memory keeps writes out of a download's way."""

import threading
from collections import Counter

# Reentrant, since the collector may close a reader at any moment.
_lock = threading.RLock()
_readers: Counter[str] = Counter()
_downloaded: set[str] = set()


def count(sha256: str, change: int) -> None:
    with _lock:
        _readers[sha256] += change


def take() -> set[str]:
    """Those that are open, or have been since the last call."""
    with _lock:
        found = dict(_readers)
        for sha256 in (sha256 for sha256, readers in found.items() if not readers):
            del _readers[sha256]
    return set(found)


def note_download(artifact_id: str) -> None:
    with _lock:
        _downloaded.add(artifact_id)


def take_downloads() -> set[str]:
    with _lock:
        found = set(_downloaded)
        _downloaded.clear()
    return found
