"""Lay out a program's weights, and put them inside its library or in a file beside it."""

import hashlib
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from opforge.errors import invalid
from opforge.graph import Tensor
from opforge.plugin import Target
from ops.ir.storage import ALIGNMENT, aligned
from ops.paging import write_array
from workers.compiler.systems import SYSTEMS

# Past this, `"weights": "auto"` takes a file. Linkers fail at about twice as much.
MAX_AUTO_EMBEDDED_BYTES = 2**30
STAMP_START = "opforge-weights:"


class Weights:
    """If it `shares` them, constants that have the same bytes are written once."""

    def __init__(self, file: BinaryIO, shares: bool) -> None:
        self._file, self._shares, self._offsets = file, shares, dict[Hashable, int]()

    def offset_of(self, constant: Tensor) -> int:
        data = np.asarray(constant.value).ravel().view("uint8")
        key = hashlib.sha256(data.data).digest() if self._shares else constant
        if key not in self._offsets:
            self._offsets[key] = self._file.seek(aligned(self._file.tell()))
            write_array(self._file, data)
        return self._offsets[key]


@dataclass(frozen=True)
class WeightsFile:
    """As in plan.h. The file's last bytes are the `stamp`, by which its library knows it."""

    name: str
    bytes: int
    stamp: str


def is_embedded(size: int, asked: str, target: Target) -> bool:
    room = SYSTEMS[target.system].max_weight_bytes
    if asked == "embedded" and size > room:
        problem = f"the weights take {size / 2**20:,.0f} MiB, and a library for {target.name} holds {room / 2**20:,.0f}"
        raise invalid("tensor_too_large", "weights", f'{problem}; use "file", or leave this key out')
    return asked == "embedded" or (asked == "auto" and size <= min(room, MAX_AUTO_EMBEDDED_BYTES))


def move_to_file(weights: Path, destination: Path) -> WeightsFile:
    with weights.open("r+b") as file:
        stamp = (STAMP_START + hashlib.file_digest(file, "sha256").hexdigest())[:ALIGNMENT]
        file.seek(aligned(weights.stat().st_size))
        file.write(stamp.encode())
    weights.rename(destination)
    return WeightsFile(destination.name, destination.stat().st_size, stamp)
