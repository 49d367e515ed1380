"""Load a network into each runtime, at its best settings. Each imports only its own library."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from opforge.loader import Bundle

# Runs once on the inputs that it was loaded with, and gives the outputs.
Infer = Callable[[], Sequence[np.ndarray]]


def opforge(folder: Path, inputs: Sequence[np.ndarray], threads: int) -> Infer:
    bundle = Bundle(folder, threads, copy=False)
    # This first run sets any dynamic dimensions.
    outputs = (
        bundle(*inputs)
        if "dims" in bundle.manifest
        else [np.empty(port["shape"], port["dtype"]) for port in bundle.manifest["outputs"]]
    )
    run = bundle.context.bind(inputs, outputs)

    def infer() -> Sequence[np.ndarray]:
        if run():
            raise RuntimeError("the run failed")
        return outputs

    return infer


def onnxruntime(
    model: Path, inputs: Sequence[np.ndarray], threads: int, provider: str = "CPUExecutionProvider", **settings: str
) -> Infer:
    from ops.onnx_runtime import open_session

    # Its errors say why a provider did not start.
    session = open_session(model, threads, provider=(provider, settings), log_severity_level=3)
    if session.get_providers()[0] != provider:
        raise RuntimeError(f"ONNX Runtime could not start its {provider}, and would be timed on the CPU")
    feed = {port.name: array for port, array in zip(session.get_inputs(), inputs, strict=True)}
    return lambda: session.run(None, feed)


def openvino(model: Path, inputs: Sequence[np.ndarray], threads: int, precision: str = "f32") -> Infer:
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": precision, "PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()
    request.infer(list(inputs), share_inputs=True)
    return lambda: request.infer(share_outputs=True).to_tuple()


def litert(model: Path, inputs: Sequence[np.ndarray], threads: int) -> Infer:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(model), num_threads=threads)
    interpreter.allocate_tensors()
    given, results = interpreter.get_input_details(), interpreter.get_output_details()

    def infer() -> Sequence[np.ndarray]:
        for port, array in zip(given, inputs, strict=True):
            interpreter.set_tensor(port["index"], array)
        interpreter.invoke()
        return [interpreter.get_tensor(port["index"]) for port in results]

    return infer
