"""The compiled bundles of a pipeline's models, one for each shape, kept loaded."""

import logging
import zipfile
from collections.abc import Callable
from pathlib import Path

from opforge.loader import Bundle

Shapes = tuple[tuple[int, ...], ...]
# Gives the zip for a step and its inputs' shapes, if the cache has one. It may start a build.
Fetch = Callable[[str, Shapes], Path | None]

# Each has an arena, and threads of its own.
MAX_LOADED, MAX_THREADS, MAX_ARENA_BYTES = 48, 192, 2**31

log = logging.getLogger(__name__)


class Bundles:
    def __init__(self, fetch: Fetch, threads: int) -> None:
        self._fetch, self.threads = fetch, threads
        # None where a bundle would not load.
        self._folders: dict[tuple[str, Shapes], Path | None] = {}
        # The least recently used is first.
        self._loaded: dict[tuple[str, Shapes], Bundle] = {}
        self._asked: set[tuple[str, Shapes]] = set()

    def begin_record(self) -> None:
        """A missing bundle is asked for once an image, so a video takes it up as soon as it is built."""
        self._asked.clear()

    def get(self, step: str, shapes: Shapes) -> Bundle | None:
        key = step, shapes
        if key not in self._folders and key not in self._asked:
            self._asked.add(key)
            if archive := self._fetch(step, shapes):
                self._folders[key] = _unpacked(archive)
        bundle = self._loaded.pop(key, None) or self._load(key)
        if bundle:
            self._loaded[key] = bundle
        return bundle

    def _load(self, key: tuple[str, Shapes]) -> Bundle | None:
        if not (folder := self._folders.get(key)):
            return None
        while self._loaded and self._is_full():
            self._loaded.pop(next(iter(self._loaded))).close()
        try:
            return Bundle(folder, self.threads, copy=False)
        except (OSError, RuntimeError) as error:
            log.warning("the bundle of %s for %s does not load, so ONNX Runtime stands in: %s", *key, error)
            self._folders[key] = None
            return None

    def _is_full(self) -> bool:
        arenas = sum(each.manifest["arena_bytes"] for each in self._loaded.values())
        return len(self._loaded) >= min(MAX_LOADED, MAX_THREADS // self.threads) or arenas > MAX_ARENA_BYTES


def _unpacked(path: Path) -> Path:
    folder = path.with_suffix("")
    with zipfile.ZipFile(path) as archive:
        archive.extractall(folder, [name for name in archive.namelist() if name.endswith((".json", ".so"))])
    path.unlink()
    return folder
