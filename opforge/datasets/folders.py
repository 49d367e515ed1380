"""The samples in a folder, and their labels."""

import re
from collections.abc import Sequence
from pathlib import Path

from opforge.client.texts import read_text
from opforge.datasets.images import ENDINGS
from opforge.errors import InputError, invalid

LABEL_LINE = re.compile(r'"?(.+?)"?\s*[\s,;]\s*"?([0-9]{1,9})"?')


def samples_in(folder: Path) -> dict[str, Path]:
    """By their paths in it, less the ending. Hidden files and files of other kinds are left out."""
    if not folder.is_dir():
        raise InputError("missing_file", f'there is no folder "{folder}"; name one that holds a file for each sample')
    found: dict[str, Path] = {}
    for path in sorted(folder.rglob("*"), key=Path.as_posix):
        inner = path.relative_to(folder)
        is_hidden = any(part.startswith(".") for part in inner.parts)
        if is_hidden or path.suffix.lower() not in (*ENDINGS, ".npy") or not path.is_file():
            continue
        if (other := found.setdefault(inner.with_suffix("").as_posix(), path)) != path:
            raise InputError("bad_input", f'"{other}" and "{path}" differ only in their endings; rename or move one')
    if not found:
        raise InputError("missing_file", f'the folder "{folder}" holds no images and no .npy files')
    return found


def matched(folders: Sequence[Path], most: int | None) -> tuple[list[str], list[list[Path]]]:
    """The names of up to so many samples from all over the first folder, and each folder's files for them."""
    found = list(map(samples_in, folders))
    names = list(found[0])
    count = min(most or len(names), len(names))
    names = [names[number * len(names) // count] for number in range(count)]
    for folder, files in zip(folders, found, strict=True):
        for name in (name for name in names if name not in files):
            problem = f'"{folder}" has no file for the sample "{found[0][name]}"'
            raise InputError("missing_file", f"{problem}; give a sample's files the same name in every folder")
    return names, [[files[name] for name in names] for files in found]


def labels_by_folder(root: Path, names: Sequence[str]) -> list[int]:
    """A subfolder's name is its class if all are numbers. Otherwise its place in their sorted list is."""
    classes = sorted(each.name for each in root.iterdir() if each.is_dir() and not each.name.startswith("."))
    are_numbers = all(re.fullmatch("[0-9]{1,9}", each) for each in classes)
    indices = {each: int(each) if are_numbers else place for place, each in enumerate(classes)}
    for name in (name for name in names if "/" not in name):
        raise invalid("bad_input", "--labels", f'"{name}" is in no subfolder of "{root}"; move it into its class\'s')
    return [indices[name.partition("/")[0]] for name in names]


def labels_in(file: Path, names: Sequence[str], paths: Sequence[Path]) -> list[int]:
    """Each line is a file's name and its class. The first may be a heading."""
    labels = {}
    for number, line in enumerate(map(str.strip, read_text(file).splitlines()), 1):
        if found := LABEL_LINE.fullmatch(line):
            labels[found[1].replace("\\", "/").removeprefix("./")] = int(found[2])
        elif line and number > 1:
            problem = f'line {number} of "{file}" is not a name and a class; write it as cat.jpg 281'
            raise invalid("bad_input", "--labels", problem)

    def label(name: str, path: Path) -> int:
        for spelling in (name + path.suffix, name, path.as_posix(), path.name, path.stem):
            if spelling in labels:
                return labels[spelling]
        raise invalid("bad_input", "--labels", f'"{file}" has no line for "{name}{path.suffix}"; add one')

    return list(map(label, names, paths))
