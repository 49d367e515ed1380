"""Look into a stored bundle: its files, their text, and its kernels' machine code."""

import shutil
import subprocess
import sys
import tempfile
import threading
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from sqlalchemy import Engine, Row

from opforge.manifest import OUTLINE_FILE
from service.api.errors import HttpError
from service.store.blobs import CHUNK_BYTES, Content, open_blob

# The files that are code, with the language to colour them as.
LANGUAGES = {".h": "c", ".c": "c", ".cl": "c", ".cu": "cuda", ".ptx": None, ".js": "js", ".mjs": "js", ".xml": None}
# The dumps of the compiler's passes.
LANGUAGES[".txt"] = None
MAX_TEXT_BYTES = 2**19
DISASSEMBLER, DISASSEMBLER_SECONDS = Path(__file__).with_name("disassembler.py"), 60

_disassemblers = threading.Semaphore(2)


@contextmanager
def opened(engine: Engine, artifact: Row[Any]) -> Iterator[zipfile.ZipFile]:
    with open_blob(engine, Content(artifact.sha256, artifact.size)) as stream, zipfile.ZipFile(stream) as archive:
        yield archive


def code_files(archive: zipfile.ZipFile) -> dict[str, str | None]:
    """With their languages, in that table's order."""
    endings = {name: PurePosixPath(name).suffix for name in archive.namelist()}
    return {name: language for end, language in LANGUAGES.items() for name in endings if endings[name] == end}


def outline_url(artifact: Row[Any], archive: zipfile.ZipFile) -> str | None:
    """Ops, exports and older bundles have no graph."""
    return f"/artifacts/{artifact.id}/files/{OUTLINE_FILE}" if OUTLINE_FILE in archive.namelist() else None


def text_of(archive: zipfile.ZipFile, name: str) -> str:
    with archive.open(name) as member:
        text = member.read(MAX_TEXT_BYTES).decode(errors="replace")
        return text + ("\n... Download the file for the rest." if member.read(1) else "")


def assembly_of(archive: zipfile.ZipFile, library: str, symbol: str) -> str:
    """Made when it is asked for, so that it costs a build no time and a bundle no room."""
    with _disassemblers, tempfile.TemporaryFile() as copy, archive.open(library) as member:
        shutil.copyfileobj(member, copy, CHUNK_BYTES)
        copy.flush()
        command = [sys.executable, "-P", str(DISASSEMBLER), symbol]
        try:
            done = subprocess.run(command, stdin=copy, env={}, capture_output=True, timeout=DISASSEMBLER_SECONDS)
        except subprocess.TimeoutExpired:
            done = subprocess.CompletedProcess(command, 1, b"", b"the disassembler took too long")
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2][:200] or "the disassembler failed"
        raise HttpError(422, "no_listing", f"{cause}; download {library}, and open it with llvm-objdump -d")
    return done.stdout.decode(errors="replace")
