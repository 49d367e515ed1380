"""Put a bundle in a folder, whole or not at all, and touch no file there that is the user's."""

import hashlib
import re
import secrets
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from opforge.errors import InputError

# The files that we wrote in a folder, as `sha256sum` lists them.
RECORD = ".opforge-sha256"
MANIFEST = "manifest.json"
# With no folder, drive or leading dot.
FILE_NAME = re.compile(r"\w[\w.+-]*", re.ASCII)
# The dumps of the compiler's passes have the one folder in a bundle.
DUMPS = "ir"
MEMBER_NAME = re.compile(f"({DUMPS}/)?{FILE_NAME.pattern}", re.ASCII)


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def temporary(folder: Path) -> Iterator[Path]:
    """A free name on the folder's own disk. Unlike with `tempfile`, what is made there gets the usual permissions."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f".opforge-{secrets.token_hex(6)}"
    try:
        yield path
    finally:
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """The file appears only if the block ends well."""
    with temporary(path.parent) as draft:
        with draft.open("w+b") as file:
            yield file
        draft.replace(path)


def extract(bundle: Path | IO[bytes], folder: Path) -> None:
    """Into a new folder. Every member becomes a plain file, whatever the zip calls it."""
    try:
        with zipfile.ZipFile(bundle) as archive:
            names = archive.namelist()
            if MANIFEST not in names:
                raise zipfile.BadZipFile(f"it has no {MANIFEST} at its root")
            if odd := [name for name in names if not MEMBER_NAME.fullmatch(name)]:
                raise zipfile.BadZipFile(f"it holds {odd[0][:100]!r}, which is no plain file name")
            if sum(member.file_size for member in archive.infolist()) > shutil.disk_usage(folder.parent).free:
                raise InputError("out_of_space", f'the bundle does not fit in "{folder.parent}"; make room there')
            folder.mkdir()
            for name in names:
                (folder / name).parent.mkdir(exist_ok=True)
                with archive.open(name) as member, (folder / name).open("wb") as copy:
                    shutil.copyfileobj(member, copy)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        subject = f'"{bundle}"' if isinstance(bundle, Path) else "the download"
        raise InputError("bad_bundle", f"{subject} is not a bundle: {error}") from None


def recorded(folder: Path) -> set[tuple[str, str]]:
    """The names and hashes of what we wrote there."""
    text = (folder / RECORD).read_text("ascii", "replace") if (folder / RECORD).is_file() else ""
    lines = re.findall(r"^([0-9a-f]{64})  (.+)$", text, re.M)
    return {(name, sha256) for sha256, name in lines if MEMBER_NAME.fullmatch(name)}


def _record(folder: Path, files: set[tuple[str, str]]) -> None:
    with replacing(folder / RECORD) as file:
        file.write("".join(f"{sha256}  {name}\n" for name, sha256 in sorted(files)).encode())


def _unchanged(folder: Path, files: set[tuple[str, str]]) -> set[str]:
    present = {name for name, _ in files if (folder / name).is_file()}
    return {name for name in present if (name, sha256_of(folder / name)) in files}


class Draft:
    """A bundle that is unpacked beside its place, and known to fit there."""

    def __init__(self, files: Path, folder: Path) -> None:
        self._files, self.folder = files, folder
        paths = filter(Path.is_file, files.rglob("*"))
        self.hashes = {path.relative_to(files).as_posix(): sha256_of(path) for path in paths}
        self._known = recorded(folder) | set(self.hashes.items())
        self._ours = _unchanged(folder, self._known)

    def check(self, force: bool) -> None:
        for path in (self.folder / name for name in sorted(self.hashes.keys() - self._ours)):
            if path.parent != self.folder and (path.parent.is_symlink() or path.parent.is_file()):
                raise InputError("in_the_way", f'"{path.parent}" is in the way of a folder; choose another output')
            if path.is_dir():
                raise InputError("in_the_way", f'the folder "{path}" is in the way; choose another output')
            if not force and (path.exists() or path.is_symlink()):
                problem = f'"{path}" is in the way, and is not as opforge wrote it'
                raise InputError("in_the_way", f"{problem}; choose another output, or replace it with force=True")

    def install(self) -> None:
        if not self.folder.exists():
            _record(self._files, set(self.hashes.items()))
            self.folder.parent.mkdir(parents=True, exist_ok=True)
            self._files.rename(self.folder)
            return
        # If this is cut short, the folder has no manifest and so is no bundle, and the next run knows every file.
        _record(self.folder, self._known)
        for name in (MANIFEST, *self._ours - self.hashes.keys()):
            (self.folder / name).unlink(missing_ok=True)
        _remove_if_empty(self.folder / DUMPS)
        for name in sorted(self.hashes, key=lambda name: name == MANIFEST):
            (self.folder / name).parent.mkdir(exist_ok=True)
            (self._files / name).replace(self.folder / name)
        _record(self.folder, set(self.hashes.items()))


@contextmanager
def drafted(bundle: Path | IO[bytes], folder: Path) -> Iterator[Draft]:
    nearest = next(each for each in (folder.absolute(), *folder.absolute().parents) if each.exists())
    if not nearest.is_dir():
        raise InputError("in_the_way", f'"{nearest}" is a file; give a folder as the output')
    with temporary(nearest) as files:
        extract(bundle, files)
        yield Draft(files, folder)


def remove_bundle(folder: Path) -> None:
    """Only the files that are as we wrote them, and then the folder if that empties it."""
    if (folder / RECORD).is_file():
        for name in (*_unchanged(folder, recorded(folder)), RECORD):
            (folder / name).unlink()
        _remove_if_empty(folder / DUMPS)
        _remove_if_empty(folder)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
