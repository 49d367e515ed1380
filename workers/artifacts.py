"""What every kind of output has: a way to run it, and a zip."""

import shutil
import zipfile
from dataclasses import dataclass, field
from pathlib import Path

from opforge.manifest import Manifest
from workers.compiler.sizing import Ranges
from workers.verification.verdict import Start

# Larger files are mostly weights, which are slow to compress and hardly shrink.
MAX_COMPRESSED_BYTES = 4 * 2**20


@dataclass(frozen=True)
class Artifact:
    """Its files are in the folder `bundle` of its scratch folder."""

    manifest: Manifest
    start: Start
    # What `start` runs it under.
    emulator: str | None = None
    # Of a library, the sizes that it takes.
    ranges: Ranges = field(default_factory=Ranges)


def write_zip(folder: Path, path: Path) -> None:
    """With fixed dates and modes, so that equal bundles are equal bytes."""
    with zipfile.ZipFile(path, "w") as archive:
        for file in sorted([*(each for each in folder.iterdir() if each.name != "ir"), *folder.glob("ir/*")]):
            entry = zipfile.ZipInfo(file.relative_to(folder).as_posix())
            entry.external_attr, entry.file_size = 0o100644 << 16, file.stat().st_size
            entry.compress_type = (
                zipfile.ZIP_DEFLATED if entry.file_size <= MAX_COMPRESSED_BYTES else zipfile.ZIP_STORED
            )
            with file.open("rb") as source, archive.open(entry, "w") as member:
                shutil.copyfileobj(source, member)
