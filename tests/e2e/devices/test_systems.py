"""The files for macOS and Windows, which no worker runs, and every target as a job in the sandbox."""

import hashlib
import json
import struct
import zipfile

import lief
import pytest

from opforge.loader import ENTRY_POINTS, Bundle
from opforge.specs import Limits
from tests.e2e.devices.catalogue import EVERY_FUNCTION
from tests.e2e.devices.conftest import require_runnable
from tests.support.building import parse_model, values
from workers.compiler.zig import Zig
from workers.sandbox.client import ForkServer, Sandbox
from workers.sandbox.scratch import Scratch

WEIGHTS = values(999)
NET = parse_model("g (float[999] x) => (y) { s = Add(x, w) y = Exp(s) }", w=WEIGHTS)


def test_a_windows_bundle_needs_only_windows_and_exports_only_its_abi(forge):
    built = forge.spec(**EVERY_FUNCTION, target="windows-x86-64", name="mine")
    manifest, dll = built.manifest, lief.PE.parse(built.folder / "mine.dll")
    assert (manifest.library, manifest.import_library, manifest.static_library) == (
        "mine.dll",
        "mine.lib",
        "mine_static.lib",
    )
    assert manifest.verification.reason == "the worker runs Linux, and cannot run windows-x86-64 code"
    assert dll.header.machine == lief.PE.Header.MACHINE_TYPES.AMD64
    assert dll.header.has_characteristic(lief.PE.Header.CHARACTERISTICS.DLL) and dll.is_pie and dll.has_nx
    assert {entry.name for entry in dll.get_export().entries} == {f"mine_{entry}" for entry in ENTRY_POINTS}
    imports = {each.name: {entry.name for entry in each.entries} for each in dll.imports}
    assert imports.keys() == {"kernel32.dll", "ucrtbase.dll"}
    assert {"CreateThread", "SleepConditionVariableSRW"} <= imports["kernel32.dll"]
    with pytest.raises(RuntimeError, match="cannot load a library for windows-x86-64"):
        Bundle(built.folder)


def test_a_mac_bundle_needs_only_libsystem_and_links_into_a_program(forge):
    built = forge.spec(**EVERY_FUNCTION, target="macos-arm64", name="mine")
    assert (built.manifest.library, built.manifest.static_library) == ("libmine.dylib", "libmine.a")
    dylib = lief.MachO.parse(built.folder / "libmine.dylib").at(0)
    assert (dylib.header.cpu_type.name, dylib.header.file_type.name) == ("ARM64", "DYLIB")
    assert dylib.build_version.minos == [11, 0, 0]
    assert {each.name for each in dylib.libraries} == {"@rpath/libmine.dylib", "/usr/lib/libSystem.B.dylib"}
    exports = {symbol.name for symbol in dylib.exported_symbols} - {"___dso_handle", "__mh_dylib_header"}
    assert exports == {f"_mine_{entry}" for entry in ENTRY_POINTS}
    assert "_pthread_create" in {symbol.name for symbol in dylib.imported_symbols}
    zig = Zig(forge.builder.registry.target("macos-arm64"), built.folder, forge.builder.zig_cache)
    for library in ("libmine.a", "libmine.dylib"):
        zig.build("exe", "-lc", "example.c", library)


def test_the_signature_of_a_mac_library_covers_its_weights(forge):
    content = (forge.model(NET, target="macos-arm64").folder / "libnet.dylib").read_bytes()
    assert content.index(WEIGHTS.tobytes()) % 64 == 0
    start = lief.MachO.parse(list(content)).at(0).code_signature.data_offset
    directory = content.index(bytes.fromhex("fade0c02"), start)
    hashes, _, _, pages, end, size, _, _, page_bits = struct.unpack_from(">5I4B", content, directory + 16)
    signed = (content[at : min(at + (1 << page_bits), end)] for at in range(0, end, 1 << page_bits))
    assert end == start
    assert content[directory + hashes :][: pages * size] == b"".join(hashlib.sha256(page).digest() for page in signed)


@pytest.fixture(scope="module")
def fork_server(tmp_path_factory):
    server = ForkServer(tmp_path_factory.mktemp("home") / "zig-cache", Limits())
    yield server
    server.close()


@pytest.mark.parametrize("target", ["aarch64", "armv7", "riscv64-v", "wasm32", "macos-arm64", "windows-x86-64"])
def test_a_job_in_the_sandbox_is_verified_there_and_gives_the_same_bytes(forge, fork_server, tmp_path, target):
    is_emulated = bool(forge.builder.registry.target(target).emulator)
    if is_emulated:
        require_runnable(target)
    here, scratch = forge.model(NET, target=target), Scratch(tmp_path)
    scratch.uploads.mkdir()
    (scratch.uploads / "net.onnx").write_bytes(NET.SerializeToString())
    scratch.write_request("convert", json.dumps(here.manifest.request), ["net.onnx"])
    scratch.log.touch()
    sandbox = Sandbox(fork_server)
    sandbox.start(scratch)
    assert (sandbox.wait(600), scratch.read_failure()) == (0, None)
    sandbox.abort()
    archive = zipfile.ZipFile(scratch.archive)
    assert json.loads(archive.read("manifest.json"))["verification"]["status"] == (
        "passed" if is_emulated else "not_run"
    )
    assert bool(fork_server.targets[target].runs) == is_emulated
    assert [name for name in archive.namelist() if archive.read(name) != (here.folder / name).read_bytes()] == []
