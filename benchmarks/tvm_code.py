"""TE with no schedule against the built-in ops, and schedules in a library against the same under TVM's runtime."""

import os
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import harness
from ops.plugins import load_registry

SCHEDULES = Path(__file__).parents[2] / "shared" / "spikes" / "cpu_schedules.py"
# That file's functions time what they make. With this, they return it.
RETURNING = """
def schedule_of(function):
    global measure
    made = []
    measure = lambda label, schedule, inputs, want: made.extend([schedule, inputs, want])
    function()
    return made
"""
TURNS = 31

_random = np.random.default_rng(0)


def aligned(values: np.ndarray) -> np.ndarray:
    """As TVM's runtime demands."""
    room = np.empty(values.size + 16, "float32")
    array = room[-room.ctypes.data % 64 // 4 :][: values.size].reshape(values.shape)
    array[...] = values
    return array


def drawn(*shape: int) -> np.ndarray:
    return aligned(_random.standard_normal(shape))


def computes() -> Iterator[tuple[str, list[np.ndarray], tuple[int, ...], dict[str, Any]]]:
    """A call of TOPI on `x` and `y`, its inputs, its result's shape, and the spec of the built-in op."""
    for side in (128, 512, 1024):
        yield "matmul(x, y)", [drawn(side, side), drawn(side, side)], (side, side), {"op": "batch_matmul"}
    for channels, side, filters, taps, stride in (
        (64, 56, 64, 3, 1),
        (128, 28, 128, 3, 1),
        (3, 224, 64, 7, 2),
        (256, 14, 512, 1, 1),
    ):
        inputs, pad = [drawn(1, channels, side, side), drawn(filters, channels, taps, taps)], taps // 2
        built_in = {"op": "onnx.Conv", "attrs": {"pads": [pad] * 4, "strides": [stride] * 2}}
        yield f"nn.conv2d_nchw(x, y, {stride}, {pad}, 1)", inputs, (1, filters, *[side // stride] * 2), built_in
    built_in = {"op": "onnx.Conv", "attrs": {"pads": [1] * 4, "group": 96}}
    yield (
        "nn.depthwise_conv2d_nchw(x, y, 1, 1, 1)",
        [drawn(1, 96, 56, 56), drawn(96, 1, 3, 3)],
        (1, 96, 56, 56),
        built_in,
    )
    for shape in ((64, 1000), (1024, 128), (512, 4096)):
        yield "nn.softmax(x)", [drawn(*shape)], shape, {"op": "onnx.Softmax"}


def _against_built_in_ops() -> None:
    title = f"TE with no schedule on {harness.target()}, in microseconds"
    harness.print_header(title, "compute", "inputs", "threads", "TE", "built-in", "share")
    for call, inputs, shape, built_in in computes():
        source, out = f"from tvm import topi\ndef f(x, y=None):\n    return topi.{call}", drawn(*shape)
        for threads in (1, 2):
            runs = {
                "te": harness.opforge_run(inputs, out, threads, source=source, language="tvm"),
                "built-in": harness.opforge_run(inputs, out, threads, **built_in),
            }
            harness.check_agreement(runs, out)
            times = harness.time_in_turns(runs, TURNS, rest=0.002)
            shapes = ", ".join("x".join(map(str, array.shape)) for array in inputs)
            share = f"{times['te'] / times['built-in']:.2f}"
            harness.print_row(call, shapes, threads, *harness.microseconds(times, times), share)


def _against_stock_tvm() -> None:
    text, spikes = SCHEDULES.read_text() + RETURNING, dict[str, Any](__name__="schedules")
    exec(text, spikes)
    tvm = spikes["tvm"]
    # LLVM also orders instructions for a CPU that it is told by name.
    targets = {"same": {"kind": "llvm", **load_registry().target(harness.target()).llvm}, "own": spikes["HOST"]}
    title = f"Schedules on {harness.target()} and one thread, in microseconds"
    harness.print_header(title, "schedule", "opforge", "stock TVM", "share", "for this very CPU", "share")
    for name in ("exp", "matmul", "direct_conv", "winograd_conv"):
        schedule, given, want = spikes["schedule_of"](spikes[name])
        inputs, out = list(map(aligned, given)), aligned(want)
        source = f"{text}\ndef scheduled(*inputs):\n    return schedule_of({name})[0]"
        tensors = list(map(tvm.runtime.from_dlpack, [*inputs, out]))
        runs = {"opforge": harness.opforge_run(inputs, out, source=source, language="tvm")}
        for label, target in targets.items():
            runs[label] = partial(tvm.compile(schedule.mod, target=target).jit()["main"], *tensors)
        harness.check_agreement(runs, out)
        np.testing.assert_allclose(out, want, 1e-3, 1e-2)
        times = harness.time_in_turns(runs, TURNS)
        cells = ([*harness.microseconds(times, [each]), f"{times['opforge'] / times[each]:.2f}"] for each in targets)
        harness.print_row(name, *harness.microseconds(times, ["opforge"]), *chain(*cells))


def main() -> None:
    os.environ["TVM_NUM_THREADS"] = "1"
    _against_built_in_ops()
    _against_stock_tvm()
