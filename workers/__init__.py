"""What a worker does: convert, compile and verify, each build in a child process."""

import os

# ONNX Runtime reports to its makers unless told not to before it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
