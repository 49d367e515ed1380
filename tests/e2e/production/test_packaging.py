"""Bundles and the client, taken by the real CMake, pkg-config and pip."""

import os
import shlex
import shutil
import subprocess
import sys
import tarfile
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest

import opforge
from service.wheels.wheel import wheel_of
from tests.e2e.production.light_install import ROOT, new_machine
from tests.support.building import HOST, needs_cc, parse_model
from tests.support.running import OPFORGE, Server
from tests.workers.compiler.test_bundles import needs

TOKEN = "the-token-of-the-packagers"
WEIGHTS = np.arange(4, dtype="float32")
NET = parse_model("g (float[4] image) => (y) { s = Sub(image, w) y = Pow(s, image) }", w=WEIGHTS)
# On ones.
PRINTED = "output 0, float32[4]: 1 0 -1 -2\n"
PROJECT = """
cmake_minimum_required(VERSION 3.19)
project(app C)
find_package(net REQUIRED)
find_package(net REQUIRED)
foreach(kind shared static)
  add_executable(with_${kind} example.c)
  target_link_libraries(with_${kind} PRIVATE net::${kind})
endforeach()
add_subdirectory(inner)
"""
INNER = """
add_library(middle INTERFACE)
target_link_libraries(middle INTERFACE net::static)
add_executable(indirect ../example.c)
target_link_libraries(indirect PRIVATE middle)
if(net_WEIGHTS_FILE)
  net_copy_weights(indirect)
endif()
"""


def run(*command, status=0, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stderr if status else done.stdout


def moved(built, tmp_path):
    """Its example goes to a project of its own."""
    folder = built.folder.rename(tmp_path / "third party")
    (folder / "example.c").rename(tmp_path / "example.c")
    return folder


@needs_cc
@needs("cmake")
@pytest.mark.parametrize("weights", ["embedded", "file"])
def test_cmake_links_either_library(forge, tmp_path, weights):
    folder = moved(forge.model(NET, weights=weights), tmp_path)
    (tmp_path / "inner").mkdir()
    (tmp_path / "CMakeLists.txt").write_text(PROJECT)
    (tmp_path / "inner" / "CMakeLists.txt").write_text(INNER)
    run("cmake", "-Werror=dev", "-S.", "-Bbuild", f"-DCMAKE_PREFIX_PATH={folder}", cwd=tmp_path)
    run("cmake", "--build", "build", cwd=tmp_path)
    assert run(tmp_path / "build/with_shared") == PRINTED
    shutil.rmtree(folder)
    assert run(tmp_path / "build/with_static") == run(tmp_path / "build/inner/indirect") == PRINTED


@needs("cmake")
@pytest.mark.parametrize(
    ("target", "system", "files"),
    [
        ("macos-arm64", "Darwin", ["libnet.a", "libnet.dylib", "@rpath/libnet.dylib"]),
        ("windows-x86-64", "Windows", ["net_static.lib", "net.dll", "net.lib"]),
        ("wasm32", "Generic", ["libnet.a"]),
    ],
)
def test_cmake_finds_the_files_of_other_systems(forge, tmp_path, target, system, files):
    folder = forge.model(NET, target=target, verify=False).folder
    (tmp_path / "CMakeLists.txt").write_text("""
        cmake_minimum_required(VERSION 3.19)
        project(app NONE)
        find_package(net REQUIRED)
        foreach(kind static shared)
          foreach(key IMPORTED_LOCATION IMPORTED_SONAME IMPORTED_IMPLIB INTERFACE_LINK_LIBRARIES)
            if(TARGET net::${kind})
              get_target_property(value net::${kind} ${key})
              if(value)
                file(APPEND found.txt "${value}\\n")
              endif()
            endif()
          endforeach()
        endforeach()""")
    run("cmake", "-S.", "-Bbuild", f"-DCMAKE_SYSTEM_NAME={system}", f"-Dnet_DIR={folder}", cwd=tmp_path)
    assert (tmp_path / "found.txt").read_text().replace(f"{folder}/", "").split() == files
    assert all((folder / name.removeprefix("@rpath/")).exists() for name in files)


@needs_cc
@needs("pkg-config")
@pytest.mark.parametrize("static", [[], ["--static"]])
def test_pkg_config_gives_the_flags_wherever_the_bundle_is(forge, tmp_path, static):
    folder = moved(forge.model(NET), tmp_path)
    flags = run("pkg-config", *static, "--cflags", "--libs", "net", env=os.environ | {"PKG_CONFIG_PATH": str(folder)})
    run("cc", *static, "example.c", *shlex.split(flags), "-o", "example", cwd=tmp_path)
    assert run(tmp_path / "example", env={} if static else {"LD_LIBRARY_PATH": folder}) == PRINTED


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("home"), OPFORGE_ADMIN_TOKEN=TOKEN) as running:
        yield running


@pytest.fixture
def client(server):
    with opforge.Client(server.url, TOKEN) as client:
        yield client


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("net.onnx").write_bytes(NET.SerializeToString())
    return new_machine(tmp_path / "machine")


def test_pip_installs_a_wheel_and_replaces_it_with_the_next_build(server, client, machine):
    program = "from net import Bundle; import numpy as np; print(*Bundle(threads=1)(image=np.ones(4, 'f'))[0])"
    first = client.convert(["net.onnx"], {"weights": "file"})
    run("pip", "install", client.download_wheel(first, "wheels"), env=machine)
    assert run("python", "-c", program, env=machine) == "1.0 0.0 -1.0 -2.0\n"

    Path("user.py").write_text(
        "from net import Bundle\nimport numpy as np\nx = np.ones(4)\n"
        "with Bundle(2) as net:\n    (y,) = net(image=x)\n    net(x, out=[y])\n"
        "    net({'image': x})\n    net(picture=x)"
    )
    typed = [sys.executable, "-m", "mypy", "--python-executable", "machine/bin/python", "--no-error-summary", "user.py"]
    errors = [
        line for line in subprocess.run(typed, capture_output=True, text=True).stdout.split("\n") if "error" in line
    ]
    assert errors and all(line.startswith("user.py:8:") for line in errors)

    Path("net.onnx").write_bytes(parse_model("g (float[4] image) => (y) { y = Neg(image) }").SerializeToString())
    second = client.convert(["net.onnx"], {"to": "tvm"}).artifact
    settings = {"OPFORGE_URL": server.url, "OPFORGE_TOKEN": TOKEN}
    run("pip", "install", run(OPFORGE, "artifacts", "wheel", second.id, env=settings).strip(), env=machine)
    assert run("python", "-c", program, env=machine) == "-1.0 -1.0 -1.0 -1.0\n"
    assert not list(Path("machine").glob("lib/*/site-packages/net/*.weights"))


@needs("qemu-x86_64")
@pytest.mark.skipif(not HOST.startswith("x86"), reason="emulates this machine's Python")
@pytest.mark.parametrize("weights", ["embedded", "file"])
def test_a_wheel_for_a_richer_cpu_says_so_on_import(client, machine, weights):
    job = client.convert(["net.onnx"], {"target": "x86-64-v4", "weights": weights, "verify": False})
    run("pip", "install", client.download_wheel(job), env=machine)
    said = run("qemu-x86_64", "-cpu", "Haswell", "machine/bin/python", "-c", "import net", status=1, env=machine)
    assert "ImportError: net: this machine's CPU lacks the instructions of x86-64-v4" in said


def test_the_route_resumes_and_says_what_has_no_wheel(server, client, machine):
    url = f"/artifacts/{client.convert(['net.onnx'], {'target': 'macos-arm64'}).artifact.id}/wheel?version=2.1"
    whole = server.http.get(url)
    assert whole.headers["content-disposition"] == 'attachment; filename="net-2.1-py3-none-macosx_11_0_arm64.whl"'
    assert server.http.head(url).headers["content-length"] == str(len(whole.content))
    assert server.http.get(url, headers={"Range": "bytes=999-"}).content == whole.content[999:]
    assert server.http.get(url, headers={"If-None-Match": whole.headers["etag"]}).status_code == 304
    Path(name := "net-2.1-py3-none-macosx_11_0_arm64.whl").write_bytes(whole.content)
    assert "not a supported wheel" in run("pip", "install", name, status=1, env=machine)
    run("pip", "install", "--platform", "macosx_14_0_arm64", "--no-deps", "--target", "mac", name, env=machine)
    assert Path("mac/net/libnet.dylib").exists()
    for options, code in (({"to": "onnx"}, "no_wheel"), ({"name": "json"}, "bad_name")):
        with pytest.raises(opforge.InputError) as refusal:
            client.download_wheel(client.convert(["net.onnx"], options), "none")
        assert (refusal.value.code, list(Path("none").iterdir())) == (code, [])


def test_a_wheel_of_large_weights_is_never_in_memory(forge, tmp_path):
    built, size = forge.model(NET, weights="file"), 2**28
    os.truncate(built.folder / "net.weights", size)
    bundle = zipfile.ZipFile(shutil.make_archive(str(tmp_path / "bundle"), "zip", built.folder))
    tracemalloc.start()
    archive = wheel_of(built.manifest, bundle, "0" * 64, forge.builder.registry, None).archive
    sent, (_, peak) = sum(map(len, archive.read(range(archive.size)))), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert sent == archive.size > size and peak < size / 16


def test_the_clients_sdist_gives_the_wheel_that_the_repository_does(machine):
    for kind in ("sdist", "wheel"):
        run(sys.executable, "-m", "hatchling", "build", "-t", kind, "-d", Path.cwd() / kind, cwd=ROOT / "client")
    (sdist,), (direct,) = Path("sdist").iterdir(), Path("wheel").iterdir()
    with tarfile.open(sdist) as files:
        assert not [name for name in files.getnames() if "__pycache__" in name or "/service/" in name]
    run("pip", "wheel", "--no-deps", sdist, env=machine)
    names = [sorted(zipfile.ZipFile(each).namelist()) for each in (direct, Path(direct.name))]
    assert names[0] == names[1] and {"opforge/loader.py", "opforge/LICENSE"} <= set(names[0])
    run("pip", "install", direct.name, env=machine)
    assert "wheel" in run("opforge", "artifacts", "--help", env=machine)
