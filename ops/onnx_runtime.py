"""The one place that starts ONNX Runtime: as an oracle, as a pipeline's first engine, and as a benchmark's peer."""

import ctypes
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from onnx import TensorProto, helper
from onnxruntime import InferenceSession, OrtValue, SessionOptions

# Its errors reach us as exceptions, so its log would only repeat them.
FATAL_ONLY = 4


def open_session(
    model: Path | bytes,
    threads: int = 1,
    config: Mapping[str, str] | None = None,
    provider: str | tuple[str, dict[str, str]] = "CPUExecutionProvider",
    **attributes: Any,
) -> InferenceSession:
    """`attributes` are those of its SessionOptions, and `config` has their entries."""
    options = SessionOptions()
    for name, value in {"intra_op_num_threads": threads, "log_severity_level": FATAL_ONLY, **attributes}.items():
        setattr(options, name, value)
    for key, entry in (config or {}).items():
        options.add_session_config_entry(key, entry)
    return InferenceSession(model, options, [provider])


def with_bfloat16_arrays(session: InferenceSession) -> Any:
    """Its own `run` neither takes nor gives arrays of bfloat16."""
    if not any(port.type == "tensor(bfloat16)" for port in (*session.get_inputs(), *session.get_outputs())):
        return session

    def run(outputs: list[str] | None, inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        arrays = {name: np.array(array, order="C") for name, array in inputs.items()}
        values = {
            name: OrtValue.ortvalue_from_numpy_with_onnx_type(array, helper.np_dtype_to_tensor_dtype(array.dtype))
            for name, array in arrays.items()
        }
        return list(map(_array_of, session.run_with_ort_values(outputs, values)))

    return SimpleNamespace(run=run)


def _array_of(value: OrtValue) -> np.ndarray:
    if value.element_type() != TensorProto.BFLOAT16:
        return np.array(value.numpy())
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return np.frombuffer(data, "bfloat16").reshape(value.shape())
