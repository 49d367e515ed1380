"""The ONNX model that every format becomes, and the passes on it."""
