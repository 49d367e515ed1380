"""TVM modules from the service, in programs of their own, and for other systems."""

import re
import shutil
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

import lief
import pytest
import tvm_ffi.libinfo

from opforge.manifest import Manifest
from ops.plugins import why_not_runnable
from service.dashboard.snippets import snippets_of
from tests.e2e.production.light_install import ROOT
from tests.support.building import HOST, parse_model, values
from tests.support.running import OPFORGE, Server
from workers.compiler.zig import Zig
from workers.verification.qemu import qemu_command
from workers.verification.verdict import NotRun

TOKEN = "the-token-of-the-tvm-users"
FUNCTIONS = {f"__tvm_ffi_{name}" for name in ("main", "output_shapes", "reset", "set_seed", "set_threads")}
SUM = parse_model("g (float[1000000] x, float[1000000] h) => (next, y) { next = Add(x, h) y = Neg(x) }")
PRELUDE = """
import ctypes, os, signal, threading, numpy as np, tvm_ffi
module = tvm_ffi.load_module("./libnet.so", keep_module_alive=False)
def flips(value):
    x, y = np.full((2, 1000000), value, "float32")
    module.main(x, y)
    return (y == -value).all()
"""
FORKS = """
module.set_threads(3)
def keep_calling():
    while True:
        flips(1)
for _ in range(2):
    threading.Thread(target=keep_calling, daemon=True).start()
for _ in range(20):
    if not (child := os.fork()):
        signal.alarm(60)
        os._exit(not (flips(2) and flips(3)))
    assert os.waitpid(child, 0)[1] == 0
print("done", flush=True)
# As a C program ends. Python would first end its daemon threads, which tvm_ffi itself does not survive.
ctypes.CDLL(None).exit(0)
"""
# It stands in for tvm_ffi, of which there is no build here for other CPUs.
CALLER = """
#include <dlfcn.h>
#include <stdio.h>
#include <tvm/ffi/c_api.h>
void TVMFFIErrorSetRaisedFromCStr(const char *kind, const char *message) { printf("%s: %s\\n", kind, message); }
int main(void) {
    void *library = dlopen("./libflip.so", RTLD_NOW);
    TVMFFISafeCallType call = dlsym(library, "__tvm_ffi_main");
    float x[] = {0, 1, 2, 3}, y[3];
    int64_t size = 3;
    DLTensor in = {x, {kDLCPU}, 1, {kDLFloat, 32, 1}, &size, NULL, 4}, out = {y, {kDLCPU}, 1, {kDLFloat, 32, 1}, &size};
    TVMFFIAny result = {0}, arguments[2] = {{kTVMFFIDLTensorPtr, .v_ptr = &in}, {kTVMFFIDLTensorPtr, .v_ptr = &out}};
    if (!call(NULL, arguments, 2, &result)) printf("%g %g\\n", y[0], y[2]);
    size = 5000000000;
    return call(NULL, arguments, 2, &result) != -1 || dlclose(library);
}
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def flip(forge, **options):
    inputs, dims = [{"shape": ["n"]}], {"n": {"max": 9}}
    return forge.spec(op="negative", inputs=inputs, dims=dims, to="tvm", name="flip", **options)


def test_the_manuals_example_and_the_dashboards_run_with_only_tvm_ffi_and_numpy(tmp_path):
    page, site = (ROOT / "docs" / "tvm-modules.md").read_text(), tmp_path / "site"
    site.mkdir()
    for package in map(distribution, ("apache-tvm-ffi", "numpy", "typing_extensions")):
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            (site / top).symlink_to(package.locate_file(top))
    with Server(tmp_path / "home", OPFORGE_ADMIN_TOKEN=TOKEN) as server:
        settings = {"OPFORGE_URL": server.url, "OPFORGE_TOKEN": TOKEN, "PATH": str(OPFORGE.parent)}
        run("/bin/sh", "-ec", re.findall("```sh\n(.*?)```", page, re.S)[0], cwd=tmp_path, env=settings)
        assert (
            server.compile({"op": "abs", "inputs": [{"shape": [1]}], "to": "tvm", "target": "wasm32"}).status_code
            == 422
        )
    folder, bare = tmp_path / "build" / "product", {"PYTHONPATH": site}
    example = re.findall("```python\n(.*?)```", page, re.S)[0]
    assert run(sys.executable, "-S", "-c", example, cwd=tmp_path, env=bare) == "64.0\n"
    manifest = Manifest.model_validate_json((folder / "manifest.json").read_text())
    assert (manifest.to, manifest.verification.status) == ("tvm", "passed")
    assert "[64. 64. 64. 64.]" in run(
        sys.executable, "-S", "-c", snippets_of(manifest, "")[0].code, cwd=folder, env=bare
    )


@pytest.mark.parametrize("state", [[{"input": "h", "output": "next"}], None])
def test_a_fork_amid_calls_and_an_exit_amid_calls_do_no_harm(forge, state):
    options = {"state": state} if state else {"outputs": ["y"]}
    built = forge.model(SUM, to="tvm", **options)
    assert run(sys.executable, "-W", "ignore", "-c", PRELUDE + FORKS, cwd=built.folder) == "done\n"


@pytest.mark.skipif(not (HOST.startswith("x86") and shutil.which("qemu-x86_64")), reason="emulates this Python")
def test_a_cpu_without_the_instructions_gets_an_error(forge):
    built = forge.model(SUM, to="tvm", outputs=["y"], target="x86-64-v4", verify=False)
    program = f"{PRELUDE}try: flips(1)\nexcept RuntimeError as error: print(error)"
    said = run("qemu-x86_64", "-cpu", "Haswell", sys.executable, "-c", program, cwd=built.folder)
    assert "this machine cannot run x86-64-v4 code" in said


def test_a_module_for_a_gpu_takes_tensors_of_the_cpu(forge):
    if reason := why_not_runnable(forge.builder.registry.target("opencl")):
        pytest.skip(reason)
    built = forge.model(SUM, to="tvm", outputs=["y"], target="opencl")
    assert run(sys.executable, "-c", f"{PRELUDE}print(flips(2))\ndel module", cwd=built.folder) == "True\n"


def test_the_other_options_of_a_build_hold(forge):
    model = parse_model("g (float[4, 64] x) => (y) { y = MatMul(x, w) }", w=(64, 32))
    options = {"precision": "int8", "dump": True, "profile": True, "weights": "file"}
    native, module = (forge.model(model, to=to, **options) for to in ("native", "tvm"))
    assert module.manifest.verification.status == "passed" and module.manifest.profile
    assert module.manifest.accuracy == native.manifest.accuracy
    different = [
        path.name
        for path in sorted(native.folder.rglob("*.*"))
        if path.read_bytes() != (module.folder / path.relative_to(native.folder)).read_bytes() and path.suffix != ".txt"
    ]
    assert different == ["libnet.so", "manifest.json"]
    assert (native(x := values((4, 64))) == module(x)).all()


@pytest.mark.parametrize("name", ["aarch64", "armv7", "riscv64"])
def test_main_runs_on_other_cpus(forge, name):
    target = forge.builder.registry.target(name)
    try:
        emulator = qemu_command(target)
    except NotRun as reason:
        pytest.skip(str(reason))
    folder = flip(forge, target=name).folder
    (folder / "caller.c").write_text(CALLER)
    zig, headers = Zig(target, folder, forge.builder.zig_cache), f"-I{tvm_ffi.libinfo.find_include_path()}"
    zig.build("exe", "-lc", "-rdynamic", *["-fcompiler-rt"] * (target.pointer_bytes == 4), headers, "caller.c")
    assert run(*emulator, "./caller", cwd=folder) == "-1 -3\nValueError: n is 5000000000; it must be from 1 to 9\n"


@pytest.mark.parametrize("target", ["macos-arm64", "windows-x86-64"])
def test_other_systems_get_the_functions_and_need_no_tvm_to_load(forge, target):
    built = flip(forge, target=target)
    library = lief.parse(Path(built.folder, built.manifest.library))
    prefix = "_" * (target == "macos-arm64")
    assert {prefix + name for name in FUNCTIONS} <= {each.name for each in library.exported_functions}
    assert not [each.name for each in library.imported_functions if "TVM" in each.name]
