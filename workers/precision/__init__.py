"""Lower a float model's precision, as a rewrite of its ONNX, and measure what that costs."""
