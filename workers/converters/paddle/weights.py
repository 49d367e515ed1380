"""Read Paddle's weights: tensors without names, back to back in the sorted order of their names, or a file each."""

import io
import math
import posixpath
import struct

import numpy as np
from google.protobuf.message import DecodeError

from workers.converters.common.uploads import Uploads
from workers.converters.paddle.program import PaddleProgram
from workers.converters.paddle.schema import DTYPES, TensorDesc
from workers.graph.refusals import bad_file, damaged

ONE_EXPORT = "send the model and the weights of one export"


def read_combined(uploads: Uploads, file: str, program: PaddleProgram) -> dict[str, np.ndarray]:
    return _read(uploads, file, sorted(program.parameters), program)


def read_separate(uploads: Uploads, model_file: str, program: PaddleProgram) -> dict[str, np.ndarray]:
    weights: dict[str, np.ndarray] = {}
    for name in sorted(program.parameters):
        file = posixpath.join(posixpath.dirname(model_file), name)
        if file not in uploads.paths:
            problem = f'has weights, such as "{name}"; send its .pdiparams file with it'
            raise bad_file(model_file, problem, "missing_file")
        weights |= _read(uploads, file, [name], program)
    return weights


def _read(uploads: Uploads, file: str, names: list[str], program: PaddleProgram) -> dict[str, np.ndarray]:
    data = uploads.path(file).read_bytes()
    stream = io.BytesIO(data)
    weights: dict[str, np.ndarray] = {}
    for name in names:
        if stream.tell() == len(data):
            raise bad_file(file, f"holds {len(weights)} tensors, and the model has {len(names)}; {ONE_EXPORT}")
        try:
            weights[name] = _tensor(data, stream, file)
        except (struct.error, DecodeError, ValueError, OverflowError):
            raise damaged(file, f'is cut short, damaged or no Paddle weights file: "{name}" cannot be read') from None
        _check_shape(file, name, weights[name], program)
    if stream.tell() < len(data):
        raise bad_file(file, f"holds more than the model's {len(names)} tensors; {ONE_EXPORT}")
    return weights


def _tensor(data: bytes, stream: io.BytesIO, file: str) -> np.ndarray:
    """A view of the tensor at the stream's position."""
    version, offset_tables = _unpack("<IQ", stream)
    if version:
        raise ValueError(version)
    for _ in range(offset_tables):
        stream.seek(_unpack("<Q", stream)[0], io.SEEK_CUR)
    _, header_size = _unpack("<II", stream)
    header = TensorDesc.FromString(stream.read(header_size))
    if not header.HasField("data_type") or any(size < 0 for size in header.dims):
        raise ValueError(header)
    if header.data_type not in DTYPES:
        raise bad_file(file, "holds weights of a type such as float8 or complex; export the model in float32")
    array = np.frombuffer(data, DTYPES[header.data_type], math.prod(header.dims), stream.tell())
    stream.seek(array.nbytes, io.SEEK_CUR)
    return array.reshape(list(header.dims))


def _unpack(layout: str, stream: io.BytesIO) -> tuple[int, ...]:
    return struct.unpack(layout, stream.read(struct.calcsize(layout)))


def _check_shape(file: str, name: str, array: np.ndarray, program: PaddleProgram) -> None:
    wanted = program.tensors[name].shape if name in program.tensors else None
    # Counters and states may be stated as scalars, or with dynamic sizes.
    if wanted and None not in wanted and wanted != array.shape and (wanted, array.shape) != ((1,), ()):
        problem = f'has the shape {list(array.shape)} where the model\'s "{name}" is {list(wanted)}'
        raise bad_file(file, f"{problem}; {ONE_EXPORT}")
