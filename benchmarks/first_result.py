"""python -m benchmarks.first_result RUNTIME MODEL INPUTS: the seconds to a first result, and the peak bytes after ten.

Importing the runtime counts in neither.
"""

import sys
import time
from importlib import import_module
from pathlib import Path

import numpy as np

from benchmarks import contenders
from benchmarks.memory import status_bytes

if __name__ == "__main__":
    runtime, model, inputs = sys.argv[1], Path(sys.argv[2]), list(np.load(sys.argv[3]).values())
    if runtime != "opforge":
        # Our way of opening ONNX Runtime imports ONNX too, which is not its cost.
        import_module("ops.onnx_runtime" if runtime == "onnxruntime" else runtime)
    before, start = status_bytes("self", "VmRSS"), time.perf_counter()
    infer = getattr(contenders, runtime)(model, inputs, 1)
    infer()
    seconds = time.perf_counter() - start
    for _ in range(10):
        infer()
    print(seconds, status_bytes("self", "VmHWM") - before)
