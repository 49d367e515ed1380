"""Weights in a file, on the other targets."""

import json
import subprocess

import lief
import numpy as np
import pytest

from tests.e2e.devices.conftest import require_runnable
from tests.support.building import HOST, run_onnxruntime
from tests.workers.compiler.test_weights_file import NET, X
from workers.compiler.zig import Zig

FLEET = "x86-64-any" if HOST.startswith("x86") else "aarch64-any"
IN_NODE = """
import { readFile } from "node:fs/promises";
import { instantiate, load } from "./opforge_bundle.mjs";
const x = Float32Array.from(JSON.parse(process.argv[1])), manifest = JSON.parse(await readFile("manifest.json"));
const [module, weights] = [await readFile("net.wasm"), await readFile("net.weights")];
const tried = (loading) => loading.then((bundle) => Array.from(bundle.run(x)[0].data), (error) => error.message);
const given = [weights, undefined, weights.subarray(64), new Uint8Array(weights.length), new Blob([weights, "more"])];
const loadings = [load(), ...given.map((each) => instantiate(manifest, module, each))];
console.log(JSON.stringify(await Promise.all(loadings.map(tried))));
"""


@pytest.mark.parametrize("target", ["aarch64", "armv7", "riscv64", "wasm32", "opencl"])
def test_it_is_verified(forge, target):
    require_runnable(target)
    manifest = forge.model(NET, target=target, weights="file").manifest
    assert (manifest.weights, manifest.verification.status) == ("net.weights", "passed")


def test_a_library_for_a_fleet_has_one_file(forge):
    """Its verification passes only on a CPU that runs its richest code."""
    built = forge.model(NET, target=FLEET, weights="file")
    assert built.manifest.weights == "net.weights"
    np.testing.assert_allclose(built(X), run_onnxruntime(NET, X)[0], 1e-4, 1e-4)


def test_the_javascript_loader_streams_it_in_and_refuses_another(forge):
    folder = forge.model(NET, target="wasm32", weights="file", verify=False).folder
    command = ["node", "--input-type=module", "--eval", IN_NODE, json.dumps(X.ravel().tolist())]
    loaded, given, none, *wrong = json.loads(subprocess.check_output(command, cwd=folder))
    np.testing.assert_allclose(loaded, run_onnxruntime(NET, X)[0].ravel(), 1e-4, 1e-4)
    assert given == loaded
    assert none == "this bundle keeps its weights in net.weights; give that file too"
    assert [each.partition(";")[0] for each in wrong] == ["net.weights is cut short, or is another build's"] * 3


def test_a_mac_library_maps_it_with_libsystem_alone(forge):
    built = forge.model(NET, target="macos-arm64", weights="file")
    dylib = lief.MachO.parse(built.folder / "libnet.dylib").at(0)
    assert {each.name for each in dylib.libraries} == {"@rpath/libnet.dylib", "/usr/lib/libSystem.B.dylib"}
    assert {"_dladdr", "_mmap"} <= {symbol.name for symbol in dylib.imported_symbols}
    assert (built.folder / "net.weights").read_bytes()[-64:] in (built.folder / "libnet.dylib").read_bytes()
    zig = Zig(forge.builder.registry.target("macos-arm64"), built.folder, forge.builder.zig_cache)
    zig.build("exe", "-lc", "example.c", "libnet.a")
