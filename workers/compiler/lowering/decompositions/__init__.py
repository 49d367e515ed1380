"""The mappings of the format `onnx`, which `decomposition.py` calls."""
