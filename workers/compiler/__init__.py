"""From ONNX, a custom op or a graph to a linked bundle. `passes.py` has the whole road."""
