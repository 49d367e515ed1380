"""What a build cannot do, and what it still can. Every target is the test's own file, socket or process."""

import copy
import json
import os
import select
import signal
import socket
import subprocess
import sys
import zipfile

import pytest

from tests.support.building import parse_model
from tests.support.running import descendants, is_alive, kill
from tests.support.waiting import eventually
from workers.sandbox.client import Sandbox

CONV = parse_model("g (float[1,3,8,8] x) => (y) { y = Conv(x, w) }", w=(4, 3, 3, 3)).SerializeToString()
# A process that would leave the build's group, and prints its id.
DAEMON = "print(subprocess.Popen(['sleep', '600'], start_new_session=True).pid, flush=True)\n"
DESCRIPTORS = """links = [f'/proc/self/fd/{number}' for number in range(99)]
print([os.readlink(link).rpartition('/')[2][:4] for link in links if os.path.lexists(link)])"""
TAKE_MEMORY = "kept = b'x' * 150_000_000; import time; time.sleep(600)"


def attempts(statements):
    """A program that prints each statement that the kernel does not refuse."""
    return "\n".join(f"try: {each}; print({each!r})\nexcept PermissionError: pass" for each in statements)


@pytest.fixture
def bystander():
    """A process outside the build, with a secret."""
    with subprocess.Popen(["sleep", "600"], env={"PATH": os.environ["PATH"], "TOKEN": "secret"}) as process:
        yield process
        assert process.poll() is None
        process.kill()


def test_a_build_reads_code_and_no_data(box, bystander):
    (zig_cache,) = (box.home / "zig-cache").glob("*/*/h/timestamp")
    files = [box.home / "admin-token", box.home / "scratch/other/model.onnx", zig_cache]
    files += [box.packages / "shortcut/other/model.onnx", box.packages.with_name("checkout") / ".env"]
    files += [f"/proc/{bystander.pid}/{name}" for name in ("environ", "cmdline", "mem", f"root{files[0]}")]
    statements = [f"open('{file}')" for file in files] + [f"os.listdir('{box.home}')", "os.listdir('..')"]
    assert box.output(attempts(statements)) == ""
    assert (
        box.output("import lazily_imported; print(lazily_imported.ANSWER, 'secret' in str(os.environ))") == "42 False\n"
    )


def test_a_build_holds_no_descriptor_of_the_worker(box):
    assert box.output(DESCRIPTORS) == "['null', 'log.', 'log.', 'pipe']\n"


def test_a_build_writes_only_plain_files_in_its_scratch_folder(box, tmp_path):
    code = box.packages / "probe.py"
    before = code.read_bytes(), code.stat().st_mode, code.stat().st_mtime_ns
    statements = [f"open('{folder}/new', 'w')" for folder in (tmp_path, box.home, box.home / "zig-cache", "..")]
    statements += [f"open('{code}', 'a')", f"os.open('{code}', os.O_TRUNC)", f"os.unlink('{code}')"]
    statements += [f"os.rename('{box.home}/admin-token', 'mine')", f"os.mkdir('{tmp_path}/new')"]
    assert box.output(attempts(statements)) == ""
    for statement in (
        f"os.symlink('{code}', 'a')",
        f"os.link('{code}', 'a')",
        "os.mkfifo('a')",
        f"os.truncate('{code}', 0)",
    ):
        assert "Function not implemented" in box.output(statement)
    assert box.output(f"os.chmod('{code}', 0); os.utime('{code}', (0, 0))") == ""
    assert (code.read_bytes(), code.stat().st_mode, code.stat().st_mtime_ns) == before


def test_a_build_reaches_no_listener(box, tmp_path):
    places = [("AF_INET", "SOCK_STREAM", ("127.0.0.1", 0)), ("AF_INET", "SOCK_DGRAM", ("127.0.0.1", 0))]
    places += [("AF_UNIX", "SOCK_STREAM", f"\0opforge-test-{os.getpid()}"), ("AF_UNIX", "SOCK_DGRAM", f"{tmp_path}/s")]
    for family, kind, address in places:
        with socket.socket(getattr(socket, family), getattr(socket, kind)) as listener:
            listener.bind(address)
            if kind == "SOCK_STREAM":
                listener.listen()
            statement = f"s = socket.socket(socket.{family}, socket.{kind}); "
            statement += f"s.connect({listener.getsockname()!r}); s.send(b'x')"
            assert box.output(attempts([statement])) == ""
            assert not select.select([listener], [], [], 0)[0]
            exec(statement + "; s.close()", {"socket": socket})
            assert select.select([listener], [], [], 10)[0]


def test_a_build_touches_no_other_process_and_keeps_its_limits(box, bystander):
    statements = [f"os.kill({bystander.pid}, signal.SIGKILL)", "os.kill(os.getppid(), 0)", "mmap.mmap(-1, 4096)"]
    statements += [f"resource.prlimit({bystander.pid}, resource.RLIMIT_CPU, (0, 0))"]
    statements += ["resource.prlimit(0, resource.RLIMIT_FSIZE, (-1, -1))"]
    assert box.output(attempts(statements)) == ""


@pytest.mark.parametrize(
    ("statement", "complaint"),
    [
        ("bytearray(2**40)", "OPFORGE_MAX_BUILD_MEMORY_BYTES"),
        ("kept = b'x' * 400_000_000; time.sleep(600)", "OPFORGE_MAX_BUILD_MEMORY_BYTES"),
        ("m = mmap.mmap(-1, 4 * 10**8, mmap.MAP_PRIVATE); m[::4000] = bytes(10**5); time.sleep(600)", "MEMORY_BYTES"),
        (
            f"[subprocess.Popen([sys.executable, '-Sc', {TAKE_MEMORY!r}]) for _ in 'ab']; time.sleep(600)",
            "MEMORY_BYTES",
        ),
        ("open('a', 'wb').truncate(2**40)", "files take over 67108864 bytes.*OPFORGE_MAX_UNPACKED_BYTES"),
        ("[open(name, 'wb').write(bytes(2**25)) for name in 'abc']; time.sleep(600)", "files take over"),
        (
            "[(open(n, 'wb').truncate(2**25), os.open(n, 0), os.unlink(n)) for n in 'abc']; time.sleep(600)",
            "files take",
        ),
        ("for _ in range(1500): os.mkdir('a', 0o700); os.chdir('a')\nos._exit(0)", "nest too deep"),
        ("os.mkdir('bundle.zip'); os._exit(0)", "no plain file bundle.zip"),
        ("open('bundle.zip', 'w'); os._exit(0)", "no plain file manifest.json"),
    ],
    ids=range(10),
)
def test_a_build_past_a_limit_is_stopped(box, statement, complaint):
    with pytest.raises(Exception, match=complaint):
        raise box.failure(statement)


def test_what_a_build_does_to_the_zig_cache_stays_with_it(box):
    spoil = "import glob; [print(open(name, 'w').write('spoilt')) for name in glob.glob('zig-cache/o/*/libc.so.6')]"
    assert box.output(spoil) == "6\n"
    assert box.failure("pass") is None


@pytest.mark.parametrize("options", [{}, {"to": "onnx"}, {"to": "openvino"}], ids=str)
def test_every_output_is_built_and_verified_inside(any_box, options):
    with any_box.started("convert", options, {"net.onnx": CONV}) as scratch:
        assert any_box.finish(scratch) is None
        manifest = json.loads(zipfile.ZipFile(scratch.archive).read("manifest.json"))
        assert manifest["verification"]["status"] == "passed"
        linked = set() if "to" in options else {"link"}
        assert scratch.read_stages().keys() == {"read", "compile", "verify", "pack"} | linked


OLDER_KERNEL = """
import os, pathlib, socket, sys, landlockpy._syscall, seccompy
assert seccompy.supported()
landlockpy._syscall.abi_version, seccompy.supported = lambda: {landlock}, lambda: {seccomp}
from workers.sandbox.confinement import Access, Allowance, Confinement
confinement = Confinement(pathlib.Path.cwd(), Allowance(2**30, 2**30, 100))
print(*(each.partition(",")[0] for each in confinement.missing_protections()), sep="; ")
confinement.enter(pathlib.Path("scratch"), Access())
"""


@pytest.mark.parametrize(
    ("landlock", "seccomp", "said", "allowed"),
    [
        (2, True, "", []),
        (0, True, "builds can read and write all that the worker can", [0]),
        (5, False, "builds can open sockets", [1, 2]),
    ],
)
def test_an_older_kernel_protects_what_it_can_and_says_the_rest(box, tmp_path, landlock, seccomp, said, allowed):
    (tmp_path / "scratch").mkdir()
    (tmp_path / "token").touch()
    statements = ["open('token')", "socket.socket()", "os.kill(os.getppid(), 0)"]
    program = OLDER_KERNEL.format(landlock=landlock, seccomp=seccomp) + attempts(statements)
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == [said, *(statements[each] for each in allowed)]


@pytest.mark.parametrize("ending", ["finishes", "is aborted", "loses its monitor", "loses its server"])
def test_no_process_outlives_its_build(box, ending):
    with box.running(DAEMON + ("os._exit(0)" if ending == "finishes" else "time.sleep(600)")) as scratch:
        daemon = int(eventually(lambda: box.printed(scratch)))
        if ending == "is aborted":
            assert is_alive(daemon)
            box.sandbox.abort()
        else:
            server = box.server._process.pid
            if ending != "finishes":
                kill(server if ending == "loses its server" else descendants(server)[0])
            assert box.sandbox.wait(120) == (0 if ending == "finishes" else -signal.SIGKILL)
        eventually(lambda: not is_alive(daemon))
    assert box.output("print('the next build')") == "the next build\n"


def test_a_second_sandbox_builds_beside_the_first_and_holds_nothing_of_it(box):
    other = copy.copy(box)
    other.sandbox = Sandbox(box.server)
    with other.running("print('waiting', flush=True); time.sleep(600)") as scratch:
        eventually(lambda: other.printed(scratch))
        assert box.output(attempts([f"open('{scratch.log}')"])) == ""
        assert box.output(DESCRIPTORS) == "['null', 'log.', 'log.', 'pipe']\n"
        assert other.sandbox.wait(0) is None
        assert other.sandbox.abort() == -signal.SIGKILL
