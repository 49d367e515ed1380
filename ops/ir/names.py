"""Names and types as dumps spell them."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any

MAX_NAME, MAX_VALUE = 60, 80


class Names:
    """Tensors take their nodes' names, so several may share one. The second `conv` is then `conv.1`."""

    def __init__(self) -> None:
        self._given, self._counts = dict[Hashable, str](), Counter[str]()

    def __call__(self, thing: Hashable, name: str) -> str:
        if thing not in self._given:
            stem = plain(name).replace(".", "_")
            self._given[thing] = f"{stem}.{self._counts[stem]}" if self._counts[stem] else stem
            self._counts[stem] += 1
        return self._given[thing]

    def share(self, thing: Hashable, name: str) -> None:
        self._given[thing] = name


def plain(name: str) -> str:
    """Names come from users' files, and must not be able to start a line."""
    return re.sub(r"[^\w/.:#-]", "_", name[-MAX_NAME:]) or "_"


def size_text(size: Any) -> str:
    """A symbolic one has names in it."""
    return re.sub(r"[^ -~]", "_", str(size))


def type_text(dtype: str | None, shape: Iterable[Any] | None) -> str:
    sizes = "..." if shape is None else ", ".join("?" if size is None else size_text(size) for size in shape)
    return f"{dtype or '?'}[{sizes}]"


def value_text(value: Any) -> str:
    text = " ".join(repr(value).split())
    return text if len(text) <= MAX_VALUE else f"{text[:MAX_VALUE]}..."
