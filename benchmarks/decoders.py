"""SmolLM2-135M with its KV cache as state, against ONNX Runtime on the same file and against llama.cpp."""

import gc
import json
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from onnxruntime import OrtValue

from benchmarks import harness
from benchmarks.conversion import convert, cost_of
from benchmarks.model_cases import made_with_torch
from benchmarks.models import REST_SECONDS, THREADS
from opforge.loader import Bundle
from opforge.specs import Limits
from ops.onnx_runtime import open_session
from workers.build import Builder

PROMPT, STEPS, TURNS, CAPACITY = 128, 64, 5, 2048
OPTIONS: dict[str, Any] = {
    "state": [{"input": "past_key_values.*", "output": "present.*"}],
    "dims": {"batch_size": 1, "sequence_length": {"max": 512}, "total_sequence_length": {"max": CAPACITY}},
}
# From new tokens and the count of all, to the logits.
Step = Callable[[np.ndarray, int], np.ndarray]
# The seconds of the prompt, and of all the steps after it.
Timer = Callable[[], tuple[float, float]]


def _files(folder: Path) -> list[Path]:
    return sorted(folder.glob("model.onnx*"))


def _ours(folder: Path, threads: int) -> Step:
    bundle = Bundle(folder, threads, copy=False)
    logits = np.empty(bundle.manifest["outputs"][0]["shape"], "float32")

    def step(ids: np.ndarray, total: int) -> np.ndarray:
        if ids.size == total:
            bundle.reset()
        return bundle(ids, np.ones((1, total), "int64"), out=[logits])[0]

    return step


def _onnxruntime(model: Path, threads: int) -> Step:
    """As its own generator runs it: the past and the present share their buffers."""
    session = open_session(model, threads)
    binding, logits = session.io_binding(), np.empty((1, PROMPT, session.get_outputs()[0].shape[-1]), "float32")
    for past, present in zip(session.get_inputs()[2:], session.get_outputs()[1:], strict=True):
        cache = OrtValue.ortvalue_from_numpy(np.zeros((1, past.shape[1], PROMPT + STEPS, 64), "float32"))
        binding.bind_ortvalue_input(past.name, cache)
        binding.bind_ortvalue_output(present.name, cache)

    def step(ids: np.ndarray, total: int) -> np.ndarray:
        binding.bind_cpu_input("input_ids", ids)
        binding.bind_cpu_input("attention_mask", np.ones((1, total), "int64"))
        binding.bind_output("logits", "cpu", 0, np.float32, (1, ids.size, logits.shape[2]), logits.ctypes.data)
        session.run_with_iobinding(binding)
        return logits[:, : ids.size]

    return step


def _greedy(step: Step, prompt: list[int], count: int) -> tuple[list[int], float, float]:
    tokens, start = list(prompt), time.perf_counter()
    logits = step(np.array([prompt]), len(prompt))
    middle = time.perf_counter()
    for _ in range(count):
        tokens.append(int(logits[0, -1].argmax()))
        logits = step(np.array([tokens[-1:]]), len(tokens))
    return tokens, middle - start, time.perf_counter() - middle


def _timed(step: Step, prompt: list[int]) -> tuple[float, float]:
    return _greedy(step, prompt, STEPS)[1:]


def _llama_cpp(model: Path, threads: int) -> tuple[float, float]:
    def seconds(*sizes: object) -> float:
        command = ["llama-bench", "-m", model, "-t", threads, "-r", 1, "-o", "json", *sizes]
        (result,) = json.loads(subprocess.run(list(map(str, command)), check=True, capture_output=True).stdout)
        return float(result["avg_ns"]) / 1e9

    return seconds("-p", PROMPT, "-n", 0), seconds("-p", 0, "-n", STEPS, "-d", PROMPT)


def _q4_0(folder: Path) -> Path | None:
    if not shutil.which("llama-bench"):
        print("\nllama.cpp is left out, since llama-bench is not on the PATH.")
        return None
    if not (path := folder / "q4_0.gguf").exists():
        subprocess.run(["llama-quantize", folder / "fp32.gguf", path, "Q4_0"], check=True, capture_output=True)
    return path


def _bandwidth(threads: int) -> float:
    """Bytes a second, of a maximum over far more than the caches hold."""
    parts, best = [np.ones(2**27 // threads, "int32") for _ in range(threads)], 0.0
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(7):
            start = time.perf_counter()
            list(pool.map(np.max, parts))
            best = max(best, sum(each.nbytes for each in parts) / (time.perf_counter() - start))
    return best


def _rates(timers: dict[str, Timer]) -> dict[str, list[float]]:
    """Tokens a second, of the prompt and of decoding: the medians of turns."""
    seconds: dict[str, list[tuple[float, float]]] = {name: [] for name in timers}
    for _ in range(TURNS):
        for name, timer in timers.items():
            time.sleep(REST_SECONDS)
            seconds[name].append(timer())
    return {
        name: [
            count / statistics.median(own) for count, own in zip((PROMPT, STEPS), zip(*each, strict=True), strict=True)
        ]
        for name, each in seconds.items()
    }


def _build_cost(folder: Path) -> None:
    with tempfile.TemporaryDirectory() as zig_cache:
        builder, files = Builder(Path(zig_cache), Limits()), _files(folder)
        builder.warm_up()
        gc.freeze()
        harness.print_header(
            "Building 4-bit SmolLM2", "build", "CPU seconds", "peak memory, in model sizes", "without mapped files"
        )
        for name, verify in (("verified", True), ("not verified", False)):
            cost = cost_of(partial(convert, builder, files, **OPTIONS, verify=verify))
            size = sum(each.stat().st_size for each in files)
            harness.print_row(
                name,
                f"{cost.cpu_seconds:.0f}",
                *(f"{each / size:.1f}" for each in (cost.peak_bytes, cost.anonymous_bytes)),
            )


def main() -> None:
    folder = made_with_torch("smollm")
    _build_cost(folder / "int4")
    greedy, gguf = json.loads((folder / "done.json").read_bytes()), _q4_0(folder)
    bundles = {name: harness.convert(_files(folder / name), **OPTIONS) for name in ("int4", "fp32")}
    prompt, wanted = np.resize(greedy["tokens"], PROMPT).tolist(), greedy["tokens"]
    got = _greedy(_ours(bundles["fp32"], 0), wanted[: greedy["prompt"]], len(wanted) - greedy["prompt"])[0]
    assert got == wanted, "the greedy tokens are not PyTorch's"
    print(f"\nIn float32, all {len(wanted) - greedy['prompt']} greedy tokens are PyTorch's.")

    columns = ("weights", "threads", "phase", "opforge", "ORT", "ratio", "llama.cpp", "ratio", "share of bandwidth")
    harness.print_header(f"SmolLM2-135M on {harness.target()}, in tokens a second", *columns)
    for name, bundle in bundles.items():
        for threads in THREADS:
            steps = {"opforge": _ours(bundle, threads), "ORT": _onnxruntime(folder / name / "model.onnx", threads)}
            ours, theirs = (step(np.array([prompt]), PROMPT).ravel() for step in steps.values())
            assert np.corrcoef(ours, theirs)[0, 1] > 0.995
            timers: dict[str, Timer] = {peer: partial(_timed, step, prompt) for peer, step in steps.items()}
            rates = _rates(
                timers | ({"llama.cpp": partial(_llama_cpp, gguf, threads)} if gguf and name == "int4" else {})
            )
            read = rates["opforge"][1] * next(bundle.glob("*.so")).stat().st_size
            shares = "", f"{read / (bandwidth := _bandwidth(threads)):.0%} of {bandwidth / 1e9:.0f} GB/s"
            for at, phase in enumerate(("prompt", "decoding")):
                own, cells = rates["opforge"][at], []
                for peer in ("ORT", "llama.cpp"):
                    cells += [f"{rates[peer][at]:.0f}", f"{own / rates[peer][at]:.2f}"] if peer in rates else ["", ""]
                harness.print_row(name, threads, phase, f"{own:.0f}", *cells, shares[at])
