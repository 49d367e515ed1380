"""OpenCL devices that give no more than the specification promises, and drivers that cannot be used."""

import os
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from ops.backends.gpu import programs
from tests.e2e.devices.gpus import needs_opencl
from tests.support.building import assert_identical, parse_model, ulps, values
from tests.support.gpu_models import SCHEDULE_INPUTS, SCHEDULES
from tests.support.running import Server, exp_of

pytestmark = needs_opencl

# Each result is as many steps off as it may be.
ROUGH_MATHS = """
#undef ROUNDS_DIVISION
#define OFF(T, U) __attribute__((overloadable)) T off(T x, int steps) \\
    { return isnormal(x * 2) && isnormal(x / 2) ? as_##T(as_##U(x) + (as_##U(x) & 2 ? steps : -steps)) : x; }
OFF(float, uint)
OFF(double, ulong)
#define ROUGH(name, T) __attribute__((overloadable)) T rough_##name
ROUGH(pow, float)(float x, float y) { return fabs(x) == 1 || y == 0 ? pow(x, y) : off(pow(x, y), 15); }
ROUGH(pow, double)(double x, double y) { return fabs(x) == 1 || y == 0 ? pow(x, y) : off(pow(x, y), 15); }
ROUGH(sqrt, float)(float x) { return off(sqrt(x), 2); }
ROUGH(sqrt, double)(double x) { return sqrt(x); }
#undef pow
#undef sqrt
#define pow rough_pow
#define sqrt rough_sqrt
"""
# Stands before the loader, as a driver whose kernels allow fewer work-items than their device does.
SMALL_KERNELS = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stddef.h>
int clGetKernelWorkGroupInfo(void *kernel, void *device, int what, size_t size, size_t *most, void *written) {
    return *most = 48, 0;
}
int clEnqueueNDRangeKernel(void *q, void *k, int n, void *at, size_t *all, size_t *group, int w, void *l, void *e) {
    __typeof__(clEnqueueNDRangeKernel) *launch = dlsym(dlopen("libreal.so", RTLD_NOW), "clEnqueueNDRangeKernel");
    return *group > 48 ? -54 : launch(q, k, n, at, all, group, w, l, e);
}
"""


def python(script, folder, **environment):
    """PoCL reads its settings once for a process."""
    environment = os.environ | {"POCL_CACHE_DIR": str(folder / "pocl"), "OPFORGE_DEVICE_LOG": "1"} | environment
    command = [sys.executable, "-c", f"import os, pickle, signal, sys\nif True:{script}"]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, timeout=600)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


@pytest.fixture(scope="module")
def schedules(forge):
    folder = forge.model(SCHEDULES, target="opencl", fallback=False, verify=False).folder
    (folder / "inputs").write_bytes(pickle.dumps(SCHEDULE_INPUTS))
    script = """
        from opforge_bundle import Bundle
        pickle.dump(Bundle()(*pickle.load(open("inputs", "rb"))), sys.stdout.buffer)"""
    return lambda **environment: pickle.loads(python(script, folder, **environment))


def test_smaller_work_groups_give_the_same_bits(schedules, tmp_path):
    (loader,) = Path("/usr/lib").glob("*/libOpenCL.so.1")
    (tmp_path / "libreal.so").write_bytes(loader.read_bytes().replace(b"libOpenCL.so.1\0", b"libreal.so\0\0\0\0\0"))
    build = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", "libOpenCL.so.1", "-L.", "-Wl,--no-as-needed", "-lreal"]
    subprocess.run(build, input=SMALL_KERNELS, text=True, cwd=tmp_path, check=True)
    want = schedules()
    for limit in (
        {"POCL_MAX_WORK_GROUP_SIZE": "100"},
        {"POCL_MAX_WORK_GROUP_SIZE": "1"},
        {"LD_LIBRARY_PATH": tmp_path},
    ):
        for got, same in zip(schedules(**limit), want, strict=True):
            assert_identical(got, same)


def test_a_device_without_denormals_passes_verification_and_the_manifest_says_that_it_may_be_one(tmp_path):
    script = f"""
        sys.path.insert(0, {str(Path(__file__).parents[3])!r})
        from tests.support.building import Forge, Path, np
        x, forge = np.float32([-100] * 999), Forge(Path.cwd())
        for op, inputs in (("pow", [x, x]), ("subtract", [x, x]), ("exp", [x])):
            built = forge.op(op, *inputs, target="opencl", fallback=False)
            print(built.manifest.verification.status, built.manifest.flushes_denormals)
        print(built(x).max())"""
    assert python(script, tmp_path, POCL_EXTRA_BUILD_FLAGS="-cl-denorms-are-zero") == b"passed True\n" * 3 + b"0.0\n"


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_pow_division_and_sqrt_need_only_the_promised_accuracy(forge, monkeypatch, dtype):
    class RoughPrelude:
        def render(self, **facts):
            return ROUGH_MATHS + prelude.render(**facts).replace("rough = x / y", "rough = off(x / y, 2)")

    prelude, get = programs.TEMPLATES.get_template("opencl_prelude.h"), programs.TEMPLATES.get_template
    monkeypatch.setattr(
        programs.TEMPLATES, "get_template", lambda n, *a: RoughPrelude() if "prelude" in n else get(n, *a)
    )
    random, size, kind = np.random.default_rng(0), 10**6, {"float32": "float", "float64": "double"}[dtype]
    widest = np.log(np.finfo(dtype).max)
    # From all over the range, and near 1, with powers from all over the range.
    x = np.exp(random.uniform(-widest, widest, size) * random.choice([1, 1e-2, 1e-3, 1e-6], size)).astype(dtype)
    x[x == 1] = 3
    y = (random.uniform(-1.1, 1.01, size) * widest / np.log(x.astype("float64"))).astype(dtype)
    x[:1000], y[:1000] = random.integers(-12, 13, 1000), random.integers(0, 7, 1000)
    graph = f"g ({kind}[{size}] x, {kind}[{size}] y) => (p, q, r) {{ p = Pow(x, y) q = Div(y, x) r = Sqrt(x) }}"
    power, quotient, root = forge.model(parse_model(graph), target="opencl", fallback=False, verify=False)(x, y)
    with np.errstate(all="ignore"):
        assert ulps(power, x.astype("longdouble") ** y.astype("longdouble")).max() <= 2
        assert_identical(power[:1000], x[:1000] ** y[:1000])
        assert_identical(quotient, y / x)
        assert_identical(root, np.sqrt(x))


def test_a_forked_child_gets_errors_from_an_open_driver_and_exits(forge):
    script = """
        from opforge_bundle import Bundle, np
        bundle, x = Bundle(), np.ones(9, "float32")
        if os.fork() == 0:
            signal.alarm(60)
            for call in (lambda: bundle(x), Bundle):
                try:
                    call()
                except RuntimeError as error:
                    print(error)
            sys.exit()
        print(os.wait()[1], bundle(x)[0][0])"""
    said = python(script, forge.op("negative", values(9), target="opencl", verify=False).folder)
    assert re.fullmatch(b"the run failed with code 3.*\nthis machine cannot run .*\n0 -1.0\n", said)


def test_a_driver_that_the_sandbox_hides_is_not_announced_and_builds_go_unverified(tmp_path):
    vendors = shutil.copytree("/etc/OpenCL/vendors", tmp_path / "vendors")
    probe = "\n from ops.backends.gpu.machine import ask_driver; print(ask_driver('opencl') > 0)"
    assert python(probe, tmp_path, OCL_ICD_VENDORS=vendors) == b"True\n"
    with Server(tmp_path / "home", OCL_ICD_VENDORS=vendors) as server:
        assert server.workers()[0]["targets"]["opencl"]["runs"] is None
        verification = server.compile(exp_of(9, target="opencl")).json()["artifact"]["manifest"]["verification"]
    assert verification["status"] == "not_run"
    assert verification["reason"] == "the worker has no OpenCL device that a build can open"


def test_a_device_that_cannot_load_a_bundle_leaves_it_unverified(forge, monkeypatch):
    monkeypatch.setattr(programs.Blocks, "sizes", property(lambda _: [2**60] * 3, lambda *_: None), raising=False)
    verification = forge.op("negative", values(9), target="opencl").manifest.verification
    assert (verification.status, "could not load it" in verification.reason) == ("not_run", True)
