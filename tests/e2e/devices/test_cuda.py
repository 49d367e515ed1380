"""CUDA without a GPU: what NVRTC makes of the kernels, and the host's code against a stand-in for the driver."""

import re
import subprocess
import sys
from functools import partial

import numpy as np
import pytest

from opforge import InputError
from ops.backends.gpu import cuda, machine, nvrtc
from ops.plugins import load_registry
from tests.e2e.devices import fake_cuda
from tests.e2e.devices.catalogue import build_ops
from tests.e2e.devices.gpus import assert_close, needs_nvrtc
from tests.e2e.devices.primitives import build_primitives
from tests.support.building import HOST, run_onnxruntime, values
from tests.support.gpu_models import DETECTOR, IMAGE, SCHEDULE_INPUTS, SCHEDULES

pytestmark = needs_nvrtc


@pytest.fixture
def compiled(monkeypatch):
    """The machine code and the assembler's report of each build."""
    results, compile_cuda = [], nvrtc.compile_cuda

    def reporting(source, architecture):
        results.append(compile_cuda(source, architecture, "--ptxas-options=--verbose"))
        return results[-1]

    monkeypatch.setattr(nvrtc, "compile_cuda", reporting)
    return results


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    fake_cuda.build_driver(folder := tmp_path_factory.mktemp("cuda"))
    return folder


@pytest.fixture
def on_stand_in(forge, driver, monkeypatch):
    monkeypatch.setattr(nvrtc, "compile_cuda", partial(fake_cuda.compile_for_the_cpu, driver))
    return partial(forge.model, target="cuda-sm80", verify=False)


@pytest.mark.parametrize("target", ["cuda-sm80", "cuda-sm90"])
def test_every_schedule_compiles_without_spills(forge, compiled, target):
    built = forge.model(SCHEDULES, target=target, fallback=False, verify=False)
    ((code, report),) = compiled
    assert built.manifest.target == f"{HOST}+{target}"
    assert code in (built.folder / built.manifest.library).read_bytes()
    assert set(re.findall(r"for 'sm_(\d+)'", report)) == {target.removeprefix("cuda-sm")}
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", report)) == {"0"}
    assert max(map(int, re.findall(r"Used (\d+) registers", report))) <= 128


def test_bfloat16_compiles(forge, compiled):
    build_ops(forge, "cuda-sm61", [("subtract", "bfloat16")])
    assert "for 'sm_61'" in compiled[0][1]


def test_every_primitive_compiles_for_a_gpu_that_is_not_listed(forge, compiled):
    build_primitives(forge, "cuda-sm61", ["float16", "float64", "int8", "uint64"])
    assert "for 'sm_61'" in compiled[0][1]


def test_a_gpu_that_nvrtc_does_not_know_is_refused(forge):
    with pytest.raises(InputError, match=r"NVRTC does not know sm83; use one of .*cuda-sm86"):
        forge.op("exp", values(4), target="cuda-sm83")


def test_without_a_gpu_a_bundle_is_built_unverified_and_create_gives_null(forge, monkeypatch):
    monkeypatch.setattr("ops.backends.gpu.cuda.ask_driver", lambda device: 0)
    built = forge.op("exp", values(4), target="cuda-sm80")
    assert built.manifest.verification.status == "not_run"
    assert "no NVIDIA GPU" in built.manifest.verification.reason
    command = [sys.executable, "-c", "import opforge_bundle; opforge_bundle.Bundle()"]
    environment = {"CUDA_VISIBLE_DEVICES": "", "OPFORGE_DEVICE_LOG": "1"}
    done = subprocess.run(command, cwd=built.folder, env=environment, capture_output=True, text=True, check=False)
    assert re.search("there is no driver: libcuda.so.1|cuInit failed", done.stderr)
    assert f"cannot run {HOST}+cuda-sm80 code" in done.stderr


def test_a_worker_runs_the_code_of_its_gpus_generation(driver, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(driver))
    monkeypatch.setattr("ops.backends.gpu.cuda.ask_driver", machine.ask_driver.__wrapped__)
    reasons = {n: load_registry().target(f"cuda-sm{n}").why_no_device() for n in (75, 80, 86, 89, 90)}
    assert [n for n, reason in reasons.items() if reason is None] == [80, 86]
    assert cuda.own_target() == "cuda-sm86"
    assert reasons[90] == "the worker's GPU is an sm86, which does not run sm90 code"


def test_every_schedule_is_right_whatever_the_order_of_threads(on_stand_in, driver):
    built = on_stand_in(SCHEDULES)
    outputs, changes = fake_cuda.apart(fake_cuda.second_run, driver, built.folder, SCHEDULE_INPUTS)
    assert_close(outputs, run_onnxruntime(SCHEDULES, *SCHEDULE_INPUTS))
    # Beside the inputs and outputs, only the code of a wrong index travels.
    assert changes["uploaded"] == sum(array.nbytes for array in SCHEDULE_INPUTS) + 4
    assert changes["downloaded"] == sum(array.nbytes for array in outputs) + 4
    assert (changes["graph_launches"], changes["held"]) == (1, 0)


def test_a_split_graph_copies_only_what_the_other_side_reads(on_stand_in, driver):
    built = on_stand_in(DETECTOR)
    outputs, changes = fake_cuda.apart(fake_cuda.second_run, driver, built.folder, [IMAGE])
    assert_close(outputs, run_onnxruntime(DETECTOR, IMAGE))
    boxes_and_scores, gate = 5 * 256 * 4, 4
    assert (changes["uploaded"], changes["downloaded"]) == (IMAGE.nbytes + gate, boxes_and_scores + outputs[1].nbytes)
    assert (changes["graph_launches"], changes["held"]) == (2, 0)


def test_whichever_call_of_the_driver_fails_is_reported_and_leaks_nothing(forge, on_stand_in, driver):
    x, y = values((2, 8), "float32"), np.ones((8, 2)).tolist()
    built = forge.spec(op="batch_matmul", inputs=[{"shape": [2, 8]}, {"value": y}], target="cuda-sm80", verify=False)
    errors, held = zip(*fake_cuda.apart(fake_cuda.failures, driver, built.folder, [x]), strict=True)
    in_a_run = [each for each in errors if "cannot run" not in each]
    # It takes the context, uploads, launches, downloads and waits.
    assert in_a_run == ["the run failed with code 3: the device's driver failed"] * 5
    assert set(held) == {0}
