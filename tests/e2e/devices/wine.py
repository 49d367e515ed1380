"""The Windows target under Wine: `pytest tests/e2e/devices/wine.py`. CI leaves it out: Zig must first build MinGW."""

import os
import subprocess
from functools import partial

import pytest

from tests.e2e.devices.catalogue import EVERY_FUNCTION, NETWORK, OPS, build_ops, check_ops
from tests.support.building import values
from tests.support.quantized import qdq_network
from workers.compiler.zig import TEMPLATES, Zig
from workers.verification.qemu import in_runner

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
TARGET = "windows-x86-64"
DLFCN = """
#include <fcntl.h>
#include <io.h>
#include <windows.h>
#define dlopen(file, mode) (_setmode(0, _O_BINARY), _setmode(1, _O_BINARY), LoadLibraryA(file))
#define dlsym (void *)GetProcAddress
#define dlerror() "the library did not load"
"""


@pytest.fixture(scope="module")
def zig_in(forge):
    return partial(Zig, forge.builder.registry.target(TARGET), cache=forge.builder.zig_cache)


@pytest.fixture(scope="module", autouse=True)
def under_wine(zig_in, tmp_path_factory):
    """Has builds verified under Wine, as those for other CPUs are under QEMU."""
    folder = tmp_path_factory.mktemp("wine")
    (folder / "dlfcn.h").write_text(DLFCN)
    zig_in(folder).cc("-I.", TEMPLATES / "runner.c", "-o", "runner.exe")

    def start(bundle, manifest, *_):
        return in_runner(["wine", folder / "runner.exe"], bundle, manifest, 3)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WINEPREFIX", str(folder / "prefix"))
        patch.setenv("WINEDEBUG", "-all")
        patch.setenv("LC_ALL", "C.UTF-8")
        patch.setenv("WINEDLLOVERRIDES", "mscoree,mshtml=")
        patch.setattr("workers.build.guarded_library", start)
        yield
        subprocess.run(["wineserver", "--wait"], check=True)


def test_the_36_ops_agree_with_numpy(forge):
    dtypes = ("float16", "float32", "float64", "int32", "bool")
    graph, artifact, _ = build_ops(forge, TARGET, [(op, dtype) for op in OPS for dtype in dtypes])
    with artifact.start() as run:
        check_ops(graph, run)


def test_a_network_a_threaded_product_and_each_function_are_verified(forge):
    x, options = values((300, 300)), {"target": TARGET, "verify": {"required": True}}
    for built in (
        forge.model(NETWORK, **options),
        forge.op("batch_matmul", x, x, **options),
        forge.spec(**EVERY_FUNCTION, **options),
    ):
        assert built.manifest.verification.status == "passed"


def test_a_quantised_network_is_verified(forge):
    built = forge.model(qdq_network("uint8").model, target=TARGET, verify={"required": True})
    assert built.manifest.verification.status == "passed"


@pytest.mark.parametrize("library", ["op_exp.lib", "op_exp_static.lib"])
def test_the_example_runs_with_either_library(forge, zig_in, library):
    folder = forge.op("exp", values(999_999), target=TARGET, verify=False).folder
    zig_in(folder).cc("example.c", library, "-o", "example.exe")
    printed = subprocess.run(["wine", "example.exe"], cwd=folder, capture_output=True, text=True, check=True).stdout
    assert printed == "output 0, float32[999999]: 2.71828 2.71828 2.71828 2.71828 ...\n"


@pytest.mark.parametrize("library", ["net.lib", "net_static.lib"])
def test_a_weights_file_is_found_in_a_folder_with_any_name(forge, zig_in, tmp_path, library):
    built = forge.model(NETWORK, target=TARGET, weights="file", verify={"required": True})
    folder = built.folder.rename(tmp_path / "模型 ü")
    zig_in(folder).cc("example.c", library, "-o", "example.exe")

    def example():
        done = subprocess.run(["wine", folder / "example.exe"], cwd="/", capture_output=True, text=True)
        return done.stdout[:8], done.stderr

    assert example() == ("output 0", "")
    os.truncate(folder / "net.weights", 64)
    assert example() == ("", "net.weights is cut short, or another build's\n")
    (folder / "net.weights").unlink()
    assert example() == ("", "net.weights cannot be read\n")
