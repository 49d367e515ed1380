"""The files of a conversion, with their zips unpacked."""

import errno
import re
import shutil
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from opforge.errors import invalid
from opforge.specs import Limits
from workers.graph.refusals import bad_file

HEAD_BYTES = 512
# What is often sent in place of a model, by its first bytes.
NOT_WEIGHTS = {
    rb"\Z": "is empty; check the download, and send it again",
    rb"version https://git-lfs": "is a Git LFS pointer, not the file itself; run `git lfs pull`, and send it again",
    rb"(?i)\s*<(!doctype html|html)": "is a web page; download the raw file, and send that",
}
EXPORT_FROM_KERAS = (
    'which only Keras can build; load the model there, call model.export("exported_model"), and send that folder zipped'
)
NOT_MODELS = NOT_WEIGHTS | {
    rb"\x89HDF": f"is an HDF5 file, as Keras saves a model, {EXPORT_FROM_KERAS}",
    rb'(?s)PK\x03\x04.{26}metadata\.json\{"keras_version': f"is a Keras model, {EXPORT_FROM_KERAS}",
    rb"(?s).{4}ORTM": "is in ONNX Runtime's own .ort format, which is not supported; send its source, the .onnx",
    rb"\x80[\x02-\x05][\x8a\x95}c(\]]": "is a pickled training checkpoint; export a model for inference",
    rb"\x1f\x8b\x08": "is compressed with gzip; unpack it, or send a zip",
}


@dataclass
class Uploads:
    """Files by name. One from a zip is named by its path in there."""

    paths: dict[str, Path]
    used: set[str] = field(default_factory=set)
    # The bytes that a reader may still unpack, of a model that is an archive itself.
    room: int = 0

    def ending(self, *endings: str) -> list[str]:
        return [name for name in self.paths if name.lower().endswith(endings)]

    def optional(self, role: str, *endings: str) -> str | None:
        """The name of the one file with such an ending, if there is one."""
        names = self.ending(*endings)
        if len(names) > 1:
            problem = f'"{names[0]}" and "{names[1]}" could each be {role}; send one model at a time'
            raise invalid("ambiguous_files", "files", problem)
        return names[0] if names else None

    def required(self, role: str, *endings: str) -> str:
        name = self.optional(role, *endings)
        if name is None:
            sent = ", ".join(f'"{each}"' for each in list(self.paths)[:5])
            raise invalid("missing_file", "files", f"{role} ({' or '.join(endings)}) is missing; send it with {sent}")
        return name

    def lone(self, role: str, *endings: str) -> str:
        """As `required`, but a file that is sent alone may have any name."""
        return next(iter(self.paths)) if len(self.paths) == 1 else self.required(role, *endings)

    def head(self, name: str) -> bytes:
        with self.paths[name].open("rb") as file:
            return file.read(HEAD_BYTES)

    def path(self, name: str) -> Path:
        """Where to read a file that is not plainly something other than a model."""
        self.check(name)
        self.used.add(name)
        return self.paths[name]

    def weights_path(self, name: str) -> Path:
        """As `path`, for bare numbers, which may start with any bytes."""
        self.check(name, NOT_WEIGHTS)
        self.used.add(name)
        return self.paths[name]

    def check(self, name: str, starts: dict[bytes, str] = NOT_MODELS) -> None:
        head = self.head(name)
        for start, problem in starts.items():
            if re.match(start, head):
                raise bad_file(name, problem)


def unpack(folder: Path, names: Sequence[str], scratch: Path, limits: Limits) -> Uploads:
    paths = {name: folder / name for name in names if not name.lower().endswith(".zip")}
    room = limits.max_unpacked_bytes
    _check_count(len(names), limits)
    for number, name in enumerate(name for name in names if name not in paths):
        Uploads({name: folder / name}).check(name)
        try:
            with zipfile.ZipFile(folder / name) as archive:
                members = _members(archive, name)
                room -= sum(member.file_size for _, member in members)
                if room < 0:
                    advice = "send less, or raise OPFORGE_MAX_UNPACKED_BYTES"
                    raise bad_file(name, f"unpacks to over {limits.max_unpacked_bytes} bytes; {advice}", "too_large")
                _check_count(len(paths) + len(members), limits)
                for position, (inner, member) in enumerate(members):
                    if inner in paths:
                        raise bad_file(name, f'holds a second "{inner}"; send each file once')
                    # Our own names on disk, so that no member's name or type decides where bytes go.
                    paths[inner] = scratch / f"unpacked-{number}-{position}"
                    with archive.open(member) as source, paths[inner].open("wb") as copy:
                        shutil.copyfileobj(source, copy)
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OSError) as error:
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise bad_file(name, f"cannot be unzipped ({str(error)[:200]}); zip the model again") from None
    return Uploads(paths, room=room)


def _check_count(files: int, limits: Limits) -> None:
    if files > limits.max_files:
        problem = f"there are over {limits.max_files}, with those in zips; send fewer, or raise OPFORGE_MAX_FILES"
        raise invalid("too_large", "files", problem)


def _members(archive: zipfile.ZipFile, name: str) -> list[tuple[str, zipfile.ZipInfo]]:
    members = []
    for member in archive.infolist():
        # Windows PowerShell writes backslashes.
        text = member.filename.replace("\\", "/")
        path = PurePosixPath(text)
        if path.is_absolute() or ".." in path.parts:
            raise bad_file(name, f'holds "{text[:200]}", which lies outside it; zip the model\'s folder itself')
        if not text.endswith("/") and not any(part == "__MACOSX" or part.startswith(".") for part in path.parts):
            members.append((str(path), member))
    if not members:
        raise bad_file(name, "holds no files; zip the model again")
    return members
