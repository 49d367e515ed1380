"""From a model file to ONNX: one folder a format."""
