"""The mappings of the format `onnx`, which `expansion.py` calls."""
