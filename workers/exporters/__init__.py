"""The outputs that are models: ONNX and OpenVINO IR."""
