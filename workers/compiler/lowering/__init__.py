"""Lower ONNX to a graph of calls with static shapes."""
