"""Find the files that a config names, in the folders that the user gives. No path leads out of those."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path

import yaml

from opforge.client.uploads import Files, Place
from opforge.errors import InputError

Named = Files | Iterable[Place | tuple[str, Place]]
# Entries that read a file which PaddleCV downloads, and so no config names.
IMPLIED = {"VQATokenLabelEncode": "tokenizer.json"}


def segments_of(path: str) -> list[str]:
    """Of a path in a config, without its scheme."""
    return [each for each in path.rpartition("://")[2].replace("\\", "/").split("/") if each not in ("", ".", "..")]


def as_pairs(files: Named) -> list[tuple[str | None, Path]]:
    """Each with its name, if it was given one."""
    items = [files] if isinstance(files, str | os.PathLike) else files.items() if isinstance(files, Mapping) else files
    return [(each[0], Path(each[1])) if isinstance(each, tuple) else (None, Path(each)) for each in items]


def files_for(config: Path, given: list[tuple[str | None, Path]]) -> dict[str, Place]:
    """Files are taken as they are. Folders, and then the config's own, are searched for the ends of its paths."""
    folders = [*(path for name, path in given if name is None and path.is_dir()), config.parent]
    wanted, found = [segments_of(path) for path in _paths_in(config)], dict[str, Place]()
    for name, path in ((name, path) for name, path in given if name or not path.is_dir()):
        ends = (end for end in _ends(list(path.absolute().parts)) if any(each[-len(end) :] == end for each in wanted))
        if found.setdefault(name := name or "/".join(next(ends, [path.name])), path) != path:
            problem = f'"{found[name]}" and "{path}" would both be sent as "{name}"'
            raise InputError("ambiguous_files", f"{problem}; give each the name that the config has for it")
    taken = [segments_of(name) for name in found]
    for segments in (each for each in wanted if not any(end in taken for end in _ends(each))):
        places = (("/".join(end), folder.joinpath(*end)) for end in _ends(segments) for folder in folders)
        found.update(islice(((name, path) for name, path in places if _is_file(path)), 1))
    return found


def _is_file(path: Path) -> bool:
    with suppress(OSError):  # A text that is too long for a name.
        return path.is_file()
    return False


def _ends(segments: list[str]) -> Iterator[list[str]]:
    """The longest first."""
    return (segments[start:] for start in range(len(segments)))


def _paths_in(config: Path) -> Iterator[str]:
    """Any text that may be one. The service says what is wrong with a config that cannot be read."""
    with suppress(yaml.YAMLError):
        texts = (token.value for token in yaml.scan(config.read_bytes()) if isinstance(token, yaml.ScalarToken))
        yield from (text for text in (IMPLIED.get(each, each) for each in texts) if "." in text or "/" in text)
