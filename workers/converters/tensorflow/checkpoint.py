"""A SavedModel's variables: a tensor bundle, which is shards of bare numbers and an index in LevelDB's table format."""

import io
import math
import posixpath
import struct
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from workers.converters.common.uploads import Uploads
from workers.converters.tensorflow.attributes import VALUE_FIELDS, dtype_of
from workers.converters.tensorflow.messages import MESSAGES
from workers.graph.refusals import bad_file, damaged

TABLE_MAGIC = bytes.fromhex("57fb808b247547db")
FOOTER_BYTES = 48
CASTAGNOLI = 0x82F63B78
# Checksums are slow in Python, and those of the smallest tensors are enough to tell another model's shard.
MAX_CHECKED_BYTES = 2**18


def read_variables(uploads: Uploads, model_file: str) -> tuple[str, dict[str, np.ndarray | None]]:
    """The index's name, and the arrays by key. One that is no array of numbers is None."""
    index = _partner(uploads, model_file, "variables.index")
    try:
        rows = dict(_table_rows(uploads.weights_path(index).read_bytes()))
        header = MESSAGES["BundleHeader"].FromString(rows.pop(b""))
        entries = {_text(key): MESSAGES["BundleEntry"].FromString(row) for key, row in rows.items()}
    except (DecodeError, ValueError, KeyError, IndexError, OverflowError, struct.error):
        raise damaged(index, "is cut short, damaged or no index of TensorFlow variables") from None
    if header.endianness:
        raise bad_file(index, "holds big-endian numbers; save the model on a little-endian machine")

    @cache
    def shard(number: int) -> tuple[str, np.ndarray]:
        name = _partner(uploads, model_file, f"variables.data-{number:05}-of-{header.num_shards:05}")
        return name, np.asarray(np.memmap(uploads.weights_path(name), "uint8", "r"))

    arrays: dict[str, np.ndarray | None] = dict.fromkeys(entries)
    checked = 0
    for key, entry in sorted(entries.items(), key=lambda item: item[1].size):
        dtype, shape = dtype_of(entry.dtype), [dim.size for dim in entry.shape.dim]
        if dtype in VALUE_FIELDS and (entry.size or math.prod(shape) == 0):
            name, data = shard(entry.shard_id) if entry.size else (index, np.empty(0, "uint8"))
            checked += abs(entry.size)
            try:
                arrays[key] = _bytes_of(entry, data, checked <= MAX_CHECKED_BYTES).view(dtype).reshape(shape)
            except ValueError:
                raise damaged(name, f'is cut short, damaged or another model\'s: it does not hold "{key}"') from None
    return index, arrays


def key_of(name: bytes, part: bytes) -> str:
    """A partitioned variable is saved a slice at a time. `7 3 0,4:-` is the first 4 rows of a 7 by 3 matrix."""
    spans = [b"0,-1" if span == b"-" else span for span in part.rpartition(b" ")[2].split(b":") if span]
    if all(span == b"0,-1" for span in spans):
        return _text(name)
    numbers = b"".join(_ordered(int(number)) for span in spans for number in span.split(b","))
    return _text(b"\0" + name + b"\0\1\1" + bytes([len(spans)]) + numbers)


def _ordered(number: int) -> bytes:
    """An encoding that sorts as the numbers do: the count of leading ones is the count of bytes."""
    size = max(number, ~number).bit_length() // 7 + 1
    return ((number % 256**size) ^ ((2**size - 1) << 7 * size)).to_bytes(size)


def _text(key: bytes) -> str:
    return key.decode(errors="backslashreplace")


def _partner(uploads: Uploads, model_file: str, name: str) -> str:
    inner = posixpath.join("variables", name)
    # A multipart upload has no folders.
    for place in (posixpath.join(posixpath.dirname(model_file), inner), inner, name):
        if place in uploads.paths:
            return place
    raise bad_file(model_file, f'keeps its variables in "{inner}"; zip its whole folder, and send that', "missing_file")


def _bytes_of(entry: Any, shard: np.ndarray, check: bool) -> np.ndarray:
    data = shard[entry.offset : entry.offset + entry.size]
    if entry.offset < 0 or data.size != entry.size or (check and masked_crc32c(data.tobytes()) != entry.crc32c):
        raise ValueError
    return data


def _table_rows(table: bytes) -> Iterator[tuple[bytes, bytes]]:
    if not table.endswith(TABLE_MAGIC):
        raise ValueError
    footer = io.BytesIO(table[-FOOTER_BYTES:])
    # The first handle is that of the filters, which a bundle does not use.
    _, index_handle = _handle(footer), _handle(footer)
    end = 0
    for _, row in _block_rows(table, *index_handle):
        start, size = _handle(io.BytesIO(row))
        if start < end:
            raise ValueError
        end = start + size
        yield from _block_rows(table, start, size)


def _block_rows(table: bytes, start: int, size: int) -> Iterator[tuple[bytes, bytes]]:
    """Each key shares a prefix with the one before. After the rows come offsets to search by, and their count."""
    end = start + size
    restart_count, is_compressed, checksum = struct.unpack("<IBI", table[end - 4 : end + 5])
    if is_compressed or masked_crc32c(table[start : end + 1]) != checksum:
        raise ValueError
    rows = table[start : end - 4 * (restart_count + 1)]
    stream, key = io.BytesIO(rows), b""
    while stream.tell() < len(rows):
        shared, own, value_size = _varint(stream), _varint(stream), _varint(stream)
        key = key[:shared] + stream.read(own)
        yield key, stream.read(value_size)


def _handle(stream: io.BytesIO) -> tuple[int, int]:
    """A block's start and size."""
    return _varint(stream), _varint(stream)


def _varint(stream: io.BytesIO) -> int:
    number = 0
    for shift in range(0, 64, 7):
        byte = stream.read(1)[0]
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number
    raise ValueError


@cache
def _crc_table() -> list[int]:
    table = np.arange(256)
    for _ in range(8):
        table = (table >> 1) ^ (table & 1) * CASTAGNOLI
    return table.tolist()


def masked_crc32c(data: bytes) -> int:
    table, crc = _crc_table(), 0xFFFFFFFF
    for byte in data:
        crc = table[(crc ^ byte) & 0xFF] ^ (crc >> 8)
    crc ^= 0xFFFFFFFF
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
