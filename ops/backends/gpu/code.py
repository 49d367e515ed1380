"""The C text of one kernel. Its macros and types are those of the preludes in `templates`."""

import math
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np

from opforge.dtypes import DType
from opforge.graph import Tensor
from ops.ir.expressions import Access

# A power of two, as every work-group's size is, so that a device with smaller groups can take the items in turns.
GROUP_SIZE = 256
# Set to an error code by a kernel that meets a wrong index.
STATUS = Tensor("status", (), "int32")
STORED_AS = {"bool": "uint8", "float16": "uint16", "bfloat16": "uint16"}


def literal(value: float, dtype: str) -> str:
    if dtype == "bool":
        return "true" if value else "false"
    if not DType(dtype).is_float:
        return f"(({dtype}){int(value)})" if abs(value) < 2**31 else f"(({dtype}){int(value) % 2**64}UL)"
    with np.errstate(over="ignore"):
        rounded = np.array(value).astype(dtype)
    if not math.isfinite(rounded):
        return f"{dtype}_from_bits({rounded.view(f'uint{rounded.itemsize * 8}')}UL)"
    return f"({rounded.item()!r}{'f' * (dtype == 'float32')})"


class Code:
    """Runs as `groups` work-groups of `items` items. They know themselves as `group` and, in `each_item`, `item`."""

    def __init__(self, groups: int, items: int = GROUP_SIZE) -> None:
        self.groups, self.items = groups, items
        # Each buffer's addresses count from an argument, so that the steps of an unrolled loop share one kernel.
        self.origins: dict[Tensor, int] = {}
        self.written: set[Tensor] = set()
        self._locals: list[str] = []
        self._lines: list[str] = []
        self._depth, self._names = 1, 0

    def line(self, text: str) -> None:
        self._lines.append("  " * self._depth + text)

    def let(self, dtype: str, value: str) -> str:
        """A new variable."""
        self.line(f"{dtype} {(name := self._name())} = {value};")
        return name

    def private(self, dtype: str, size: int) -> str:
        self.line(f"{dtype} {(name := self._name())}[{size}];")
        return name

    def kept(self, dtype: str, size: int) -> str:
        """An item's own array, which lasts from one `each_item` to the next."""
        self.line(f"{dtype} {(name := self._name())}[TURNS({self.items})][{size}];")
        return f"{name}[turn]"

    def each_item(self) -> AbstractContextManager[None]:
        """The work between two barriers."""
        return self.block(f"EACH_ITEM({self.items})")

    def local(self, dtype: str, size: int) -> str:
        """An array that the work-group shares."""
        self._locals.append(f"  LOCAL {dtype} {(name := self._name())}[{size}];")
        return name

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    @contextmanager
    def loop(self, end: int, start: str = "0", step: int = 1, unroll: bool = False) -> Iterator[str]:
        name = self._name()
        with self.block(f"{'UNROLL ' * unroll}for (int {name} = {start}; {name} < {end}; {name} += {step})"):
            yield name

    def pointer(self, access: Access) -> tuple[str, int]:
        """The buffer's name, and the element that it points at."""
        origin = self.origins.setdefault(access.buffer, access.address.offset)
        return f"b{list(self.origins).index(access.buffer)}", origin

    @property
    def arguments(self) -> list[Tensor | int]:
        return [*self.origins, *filter(None, self.origins.values())]

    def text(self) -> str:
        """All but the kernel's name."""
        pointers, origins, moves = [], [], []
        for number, (buffer, origin) in enumerate(self.origins.items()):
            # `restrict` on a written buffer would let a compiler move its loads above a barrier.
            form = "GLOBAL {} *b{}" if buffer in self.written else "GLOBAL const {} *RESTRICT b{}"
            pointers.append(form.format(STORED_AS.get(buffer.dtype, buffer.dtype), number))
            origins += [f"int origin{number}"] * bool(origin)
            moves += [f"  b{number} += origin{number};"] * bool(origin)
        head = f"({', '.join(pointers + origins)}) {{"
        lines = [head, *self._locals, "  const int group = GROUP;", *moves, *self._lines, "}\n"]
        # In OpenCL, `int8` is a vector of eight. The preludes call ours `i8`.
        return re.sub(r"\b(u?int|float)(?=\d)", lambda kind: kind[0][0], "\n".join(lines))

    def _name(self) -> str:
        self._names += 1
        return f"v{self._names}"
