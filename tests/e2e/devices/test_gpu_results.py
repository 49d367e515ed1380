"""Results on OpenCL, and on CUDA where there is a GPU. Many ops share a graph, since PoCL is slow to compile."""

import io
import json
import subprocess
import sys
import zipfile

import numpy as np
import pytest

from benchmarks.op_cases import cases
from opforge.loader import Bundle
from ops.backends.gpu.cuda import own_target
from tests.e2e.devices.catalogue import build_ops, check_ops
from tests.e2e.devices.gpus import assert_close, needs_opencl
from tests.e2e.devices.primitives import build_primitives, wrong_primitives
from tests.support.building import HOST, assert_identical, parse_model, run_onnxruntime, values
from tests.support.gpu_models import DETECTOR, IMAGE, SCHEDULE_INPUTS, SCHEDULES
from tests.support.random_graphs import RandomGraph
from tests.support.running import Server
from tests.workers.compiler import test_float16 as float16


@pytest.fixture(scope="module", params=[pytest.param("opencl", marks=needs_opencl), *filter(None, [own_target()])])
def target(request):
    return request.param


@pytest.fixture(scope="module", autouse=True)
def fresh_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("POCL_CACHE_DIR", str(tmp_path_factory.mktemp("pocl")))
        patch.setenv("OPFORGE_DEVICE_LOG", "1")
        yield


@pytest.fixture(scope="module")
def schedules(forge, target):
    return forge.model(SCHEDULES, target=target, fallback=False, verify=False)


@pytest.mark.parametrize("case", cases(44), ids=lambda case: case.op)
def test_the_36_ops(forge, target, case):
    built = forge.op(case.op, *case.inputs, attrs=case.attrs, target=target, fallback=False)
    assert built.manifest.verification.status == "passed"


def test_primitives_give_numpys_values_on_awkward_ones(forge, target):
    dtypes = ["float16", "float32", "float64", "int8", "uint16", "int32", "uint32", "int64"]
    assert wrong_primitives(*build_primitives(forge, target, dtypes)) == {}


def test_bfloat16_is_loaded_rounded_and_stored(forge, target):
    graph, artifact, _ = build_ops(forge, target, [(op, "bfloat16") for op in ("exp", "subtract", "batch_matmul")])
    with artifact.start() as run:
        check_ops(graph, run)


def test_every_schedule_agrees_with_onnx_runtime(schedules):
    assert_close(schedules(*SCHEDULE_INPUTS), run_onnxruntime(SCHEDULES, *SCHEDULE_INPUTS))


def test_float16_nodes_pass_float32_on(forge, target):
    model = float16.model_of(float16.ROWS["stored"])
    got = forge.model(model, target=target, fallback=False, verify=False)(float16.X)
    np.testing.assert_allclose(got, run_onnxruntime(model, float16.X)[0], rtol=2e-3, strict=True)


def test_a_wrong_index_fails_only_its_own_run(schedules):
    image, x, picks = SCHEDULE_INPUTS
    with Bundle(schedules.folder) as bundle, Bundle(schedules.folder) as other:
        with pytest.raises(RuntimeError, match="code 1"):
            bundle(image, x, picks + 1)
        for ours, theirs in zip(bundle(image, x, picks), other(image, x, picks), strict=True):
            assert_identical(ours, theirs)


def test_nan_and_infinity_reach_only_the_sums_that_they_are_in(schedules):
    image, x, picks = (array.copy() for array in SCHEDULE_INPUTS)
    x[0, 36, 299], x[1, 0, 0] = np.nan, np.inf
    _, weights, normal, _, total, dots = schedules(image, x, picks)
    assert np.isnan(total) and np.isnan(weights[0]).all() and np.isfinite(weights[2]).all()
    assert np.argwhere(np.isnan(normal).any(-1)).tolist() == [[0, 36], [1, 0]]
    assert np.argwhere(~np.isfinite(dots)).tolist() == [[0, 36], [1, 0]]


@pytest.mark.parametrize("seed", range(8))
def test_random_networks(forge, target, seed):
    graph = RandomGraph(seed)
    model, kernels = graph.model(graph.outputs), "reference" if seed == 7 else "tuned"
    assert forge.model(model, target=target, fallback=False, kernels=kernels).manifest.verification.status == "passed"


@pytest.mark.parametrize("dtype", ["int8", "float64"])
def test_tiles_of_other_dtypes_and_of_a_transposed_operand(forge, target, dtype):
    x, y = values((2, 70, 33), dtype), values((1, 45, 70), dtype, 1)
    got = forge.run("batch_matmul", x, y, attrs={"adj_x": True, "adj_y": True}, target=target, verify=False)
    np.testing.assert_allclose(got, x.mT @ y.mT, 0, 1e-12, strict=True)


def test_no_kernel_takes_more_arguments_than_a_driver_must_allow(forge, target):
    sums = " ".join(f"t{n} = Add(t{2 * n}, t{2 * n + 1})" for n in range(255, 0, -1))
    leaves = {f"t{n}": (n % 2 + 1, 5) for n in range(257, 512)}
    model = parse_model(f"g (float[2,5] t256) => (t1) {{ {sums} }}")
    model.graph.input.extend(
        parse_model(f"g ({', '.join(f'float{list(s)} {n}' for n, s in leaves.items())}) => () {{}}").graph.input
    )
    assert forge.model(model, target=target, fallback=False).manifest.verification.status == "passed"


def test_without_a_device_create_gives_null_and_can_say_why(schedules, target, tmp_path):
    environment = {"OCL_ICD_VENDORS": str(tmp_path), "CUDA_VISIBLE_DEVICES": "", "OPFORGE_DEVICE_LOG": "1"}
    command = [sys.executable, "-c", "import opforge_bundle; opforge_bundle.Bundle()"]
    done = subprocess.run(command, cwd=schedules.folder, env=environment, capture_output=True, text=True, check=False)
    assert ("clGetPlatformIDs failed: -1001" if target == "opencl" else "cuInit failed") in done.stderr
    assert f"cannot run {HOST}+{target} code" in done.stderr


def test_a_worker_verifies_convolutions_on_the_device_and_suppression_on_the_cpu(target, tmp_path):
    device = target.partition("-")[0]
    with Server(tmp_path / "home") as server:
        files, options = {"files": ("net.onnx", DETECTOR.SerializeToString())}, json.dumps({"target": target})
        reply = server.http.post("/convert?wait=200", files=files, data={"options": options})
        assert reply.status_code == 200, reply.text
        artifact = reply.json()["artifact"]
        zipfile.ZipFile(io.BytesIO(server.http.get(artifact["url"]).content)).extractall(tmp_path)
        targets = {each["name"]: each for each in server.http.get("/targets").json()["items"]}
    assert "native" in [each["runs"] for name, each in targets.items() if name.startswith(device)]
    assert targets["cuda-sm80"]["caveat"].startswith("untested")
    assert artifact["manifest"]["verification"]["status"] == "passed"
    places = {each["node"]: each["device"] for each in artifact["manifest"]["kernels"]}
    assert [places[node] for node in ("stem", "box_head", "nms", "mask_head")] == [device, device, "cpu", device]
    with Bundle(tmp_path) as bundle:
        assert_close(bundle(IMAGE), run_onnxruntime(DETECTOR, IMAGE))
