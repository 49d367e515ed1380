"""Parse a large ONNX file without its weights. Protobuf's own parser would copy them all, and hold the file too."""

from collections.abc import Iterator
from pathlib import Path

import onnx

from ops import paging
from workers.graph.saving import field_head

VARINT, FIXED_64, DELIMITED, FIXED_32 = 0, 1, 2, 5
# From a model down to its weights.
ROUTE = (
    onnx.ModelProto.GRAPH_FIELD_NUMBER,
    onnx.GraphProto.INITIALIZER_FIELD_NUMBER,
    onnx.TensorProto.RAW_DATA_FIELD_NUMBER,
)


def parse_model(path: Path, location: str) -> onnx.ModelProto:
    """The raw data of its large initializers become external data, at their places in this file, named `location`."""
    data = paging.file_bytes(path, 0, path.stat().st_size).data
    try:
        message = (
            _without_raw_data(data, 0, len(data), ROUTE, location) if len(data) >= paging.MIN_PAGED_BYTES else data
        )
    except (ValueError, IndexError):  # Protobuf says what is wrong with it.
        message = data
    return onnx.load_model_from_string(bytes(message))


def _without_raw_data(data: memoryview, start: int, end: int, route: tuple[int, ...], location: str) -> bytes:
    fields, parts = list(_fields(data, start, end)), list[bytes | memoryview]()
    numbers = [number for number, *_ in fields]
    # A later field of a tensor could override the place that it is given.
    if len(route) == 1 and (numbers.count(route[0]) > 1 or _is_external(data, fields)):
        return bytes(data[start:end])
    places = []
    for number, kind, head, first, last in fields:
        if (number, kind) != (route[0], DELIMITED) or last - first < paging.MIN_SPILLED_BYTES:
            parts.append(data[head:last])
        elif route[1:]:
            inner = _without_raw_data(data, first, last, route[1:], location)
            parts += [field_head(number, len(inner)), inner]
        else:
            place = onnx.TensorProto(data_location=onnx.TensorProto.EXTERNAL)
            for key, value in {"location": location, "offset": first, "length": last - first}.items():
                place.external_data.add(key=key, value=str(value))
            places.append(place.SerializeToString())
    # Last, since of two values for a field the later holds.
    return b"".join([*parts, *places])


def _is_external(data: memoryview, fields: list[tuple[int, int, int, int, int]]) -> bool:
    return any(number == onnx.TensorProto.DATA_LOCATION_FIELD_NUMBER and data[at] for number, _, _, at, _ in fields)


def _fields(data: memoryview, start: int, end: int) -> Iterator[tuple[int, int, int, int, int]]:
    """Each one's number, its wire type, where it starts, and where its value starts and ends."""
    while start < end:
        tag, first = _varint(data, start)
        if (kind := tag & 7) == DELIMITED:
            size, first = _varint(data, first)
        elif kind == VARINT:
            size = _varint(data, first)[1] - first
        elif kind in (FIXED_32, FIXED_64):
            size = 4 if kind == FIXED_32 else 8
        else:
            raise ValueError
        if first + size > end or tag < 8:
            raise ValueError
        yield tag >> 3, kind, start, first, first + size
        start = first + size


def _varint(data: memoryview, start: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = 0
    for count in range(10):
        value |= (data[start + count] & 0x7F) << 7 * count
        if data[start + count] < 0x80:
            return value, start + count + 1
    raise ValueError
