"""python -m benchmarks [SUITE ...]"""

import os
import sys
from importlib import import_module

DEFAULT_SUITES = (
    "ops",
    "matmul",
    "service",
    "models",
    "low_precision",
    "dynamic_shapes",
    "attention",
    "decoders",
    "pipelines",
)
# Each of the others takes some minutes.
SUITES = (
    *DEFAULT_SUITES,
    "accuracy",
    "conversion",
    "production",
    "custom",
    "quantization",
    "fleet",
    "large_model",
    "tvm_code",
    "frames",
)

if __name__ == "__main__":
    # Let OpenBLAS pick its best kernels, and keep the peers from reporting to their makers.
    for pin in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(pin, None)
    os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")
    if unknown := set(sys.argv[1:]) - set(SUITES):
        sys.exit(f"there is no suite {unknown.pop()}; use {', '.join(SUITES)}")
    for suite in sys.argv[1:] or DEFAULT_SUITES:
        import_module(f"benchmarks.{suite}").main()
