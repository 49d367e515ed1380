"""Keep the worker's folders out of what a source's author reads."""

import re
import sys
import tempfile
from pathlib import Path

import workers


def without_paths(text: str) -> str:
    """A file is named from its package, or from the source's own folder. Other paths are the source's, and stay."""
    folders = [*sys.path, sys.prefix, sys.base_prefix, str(Path(workers.__file__).parents[1]), tempfile.gettempdir()]
    known = {str(form) for each in map(Path, folders) if each.is_absolute() for form in (each, each.resolve())} - {"/"}
    longest_first = "|".join(map(re.escape, sorted(known, key=len, reverse=True)))
    return re.sub(rf"(?<![\w.-])(?:{longest_first})(/|(?![\w-]))", lambda found: "" if found[1] else ".", text)
