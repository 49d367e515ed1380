"""What a worker does: convert, compile and verify, each build in a child process."""

import os

# ONNX Runtime and OpenVINO report to their makers unless told not to before they are imported.
os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")
