"""The one place that starts ONNX Runtime: as an oracle, as a pipeline's first engine, and as a benchmark's peer."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onnxruntime import InferenceSession, SessionOptions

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
