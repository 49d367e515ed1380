"""The numbers of an ONNX tensor, wherever the file keeps them."""

import posixpath

import numpy as np
import onnx
from onnx import external_data_helper, helper, numpy_helper

from opforge.dtypes import DType
from opforge.plugin import DTYPES
from ops.paging import file_bytes, spilled
from workers.converters.common.uploads import Uploads
from workers.graph.refusals import bad_file, damaged


def weights_of(tensor: onnx.TensorProto, uploads: Uploads, file: str) -> np.ndarray:
    if tensor.data_type > max(onnx.TensorProto.DataType.values()):
        kind = f"the type {tensor.data_type}, which is newer than ONNX {onnx.__version__}"
        problem = f'has weights "{tensor.name}" of {kind}'
        raise bad_file(file, f"{problem}; export it with an older opset, or check that it uploads whole")
    try:
        if any(size < 0 for size in tensor.dims):
            raise ValueError
        if not external_data_helper.uses_external_data(tensor):
            return numpy_helper.to_array(tensor)
        raw, dtype = _external_bytes(tensor, uploads, file), helper.tensor_dtype_to_np_dtype(tensor.data_type)
        if dtype.name in DTYPES and not DType(dtype.name).bits % 8:
            array = raw.view(dtype).reshape(tuple(tensor.dims))
        else:
            array = numpy_helper.to_array(
                onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=raw.tobytes())
            )
    except (ValueError, TypeError, KeyError, OverflowError):
        raise damaged(file, f'has weights "{tensor.name}" whose data do not match their shape and type') from None
    # This also aligns those that the file does not.
    return np.require(spilled(array), requirements="A")


def dense_weights(tensor: onnx.SparseTensorProto, uploads: Uploads, file: str) -> np.ndarray:
    values, indices = (weights_of(part, uploads, file) for part in (tensor.values, tensor.indices))
    try:
        dense = np.zeros(list(tensor.dims), values.dtype)
        dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = values
    except (ValueError, IndexError, TypeError):
        raise damaged(file, f'has sparse weights "{tensor.values.name}" that do not match their shape') from None
    return dense


def _external_bytes(tensor: onnx.TensorProto, uploads: Uploads, file: str) -> np.ndarray:
    """The location is only ever looked up among the uploads' names, so it reaches no other file."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = posixpath.normpath(entries["location"].replace("\\", "/"))
    if location.startswith(("/", "../")):
        raise bad_file(file, f'keeps its weights in "{location[:200]}", outside the upload; save them beside the model')
    # A multipart upload has no folders.
    places = (posixpath.join(posixpath.dirname(file), location), posixpath.basename(location))
    name = next((place for place in places if place in uploads.paths), None)
    if name is None:
        raise bad_file(file, f'keeps its weights in "{location[:200]}"; send that file too', "missing_file")
    offset, path = int(entries.get("offset", 0)), uploads.weights_path(name)
    length = int(entries.get("length", path.stat().st_size - offset))
    if min(offset, length) < 0 or offset + length > path.stat().st_size:
        raise damaged(name, f'is cut short: it ends before the weights "{tensor.name}" do')
    return file_bytes(path, offset, length)
