"""A custom op in standard ONNX ops, for all the sizes of its dynamic dimensions."""
