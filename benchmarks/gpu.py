"""Verify a GPU target on this machine, and then time the networks at batch 1 beside ONNX Runtime."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks import contenders, harness
from benchmarks.model_cases import NETWORKS, Network
from ops.backends.gpu.cuda import own_target
from ops.plugins import load_registry

TESTS = Path(__file__).parents[1] / "tests" / "e2e" / "devices" / "test_gpu_results.py"
CUDA = "CUDAExecutionProvider"
# The first has our precision. By default ONNX Runtime rounds the factors of a product to TF32.
Peers = Mapping[str, Mapping[str, str]]
CUDA_PEERS: Peers = {"ORT CUDA": {"provider": CUDA, "use_tf32": "0"}, "ORT CUDA, TF32": {"provider": CUDA}}
CPU_PEERS: Peers = {"ORT CPU": {}}


def measure(network: Network, target: str, peers: Peers) -> dict[str, float]:
    """Each contender takes its inputs from the host's memory, and leaves its outputs there."""
    threads = len(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as folder:
        inputs = network.save(model := Path(folder, "net.onnx"))
        runs = {name: contenders.onnxruntime(model, inputs, threads, **settings) for name, settings in peers.items()}
        ours = contenders.opforge(harness.convert([model], target=target), inputs, 1)
    for got, want in zip(ours(), next(iter(runs.values()))(), strict=True):
        np.testing.assert_allclose(got, want, 1e-3, 1e-3 * np.abs(want).max(), err_msg=network.name)
    # A first call chooses cuDNN's algorithms, and would pass for a slow one.
    for run in runs.values():
        run()
    return harness.time_in_turns({"opforge": ours, **runs})


def speed_table(networks: Sequence[Network], target: str, peers: Peers) -> None:
    columns = (each for name in peers for each in (name, "ratio"))
    harness.print_header(f"Networks on {target}, in milliseconds", "network", "opforge", *columns)
    ratios: dict[str, list[float]] = {name: [] for name in peers}
    for network in networks:
        times, cells = measure(network, target, peers), list[str]()
        for name in peers:
            ratios[name].append(times[name] / times["opforge"])
            cells += f"{times[name] * 1e3:.2f}", f"{ratios[name][-1]:.2f}"
        harness.print_row(network.name, f"{times['opforge'] * 1e3:.2f}", *cells)
    for name, each in ratios.items():
        print(f"\nAgainst {name}, the geometric mean is {statistics.geometric_mean(each):.2f}x.")


def main() -> None:
    by_name = {network.name: network for network in NETWORKS}
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--opencl", action="store_true", help="in place of CUDA")
    parser.add_argument("--network", action="append", choices=by_name, help="only this one; may be repeated")
    parser.add_argument("--skip-tests", action="store_true", help="the networks are verified all the same")
    arguments = parser.parse_args()

    target = "opencl" if arguments.opencl else own_target()
    if target is None:
        sys.exit("this machine has no NVIDIA GPU, or no driver for it; --opencl runs the same on an OpenCL device")
    found = load_registry().target(target)
    if reason := found.why_no_compiler() or found.why_no_device():
        sys.exit(reason)
    peers = CUDA_PEERS if own_target() else CPU_PEERS
    if peers is CUDA_PEERS:
        if CUDA not in onnxruntime.get_available_providers():
            sys.exit("this ONNX Runtime has no CUDA provider; use `make bench-gpu`, which installs one that has")
        onnxruntime.preload_dlls()
    if not arguments.skip_tests and subprocess.call([sys.executable, "-m", "pytest", "-q", TESTS, "-k", target]):
        sys.exit(f"{target} failed its tests, so nothing was timed")
    speed_table([by_name[name] for name in arguments.network or by_name], target, peers)


if __name__ == "__main__":
    main()
