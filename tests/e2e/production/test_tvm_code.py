"""TVM code through the service: who may send it, and what it cannot reach."""

import io
import socket
import zipfile

import pytest

from tests.support.building import parse_model, values
from tests.support.running import Server, exp_of
from tests.support.tvm_code import FIRST_LINE, MATMUL, source_of, spec_of

X = values(8)
DOUBLE = "def double(x):\n    return x * 2.0\n"
MAPPED = source_of('@maps("onnx", "acme.Double")\n' + DOUBLE).encode()
MODEL = parse_model("g (float[8] x) => (y) { y = acme.Double(x) }").SerializeToString()
SECONDS = 24


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    limits = {"OPFORGE_BUILD_TIMEOUT_SECONDS": SECONDS, "OPFORGE_MAX_BUILD_MEMORY_BYTES": 2**29}
    with Server(tmp_path_factory.mktemp("home"), **limits) as running:
        if missing := running.http.get("/readyz").json()["missing_protections"]:
            pytest.skip(missing[0])
        yield running


@pytest.fixture(scope="module")
def clients(server):
    made = {scope: server.http.post("/tokens", json={"name": scope, "scopes": [scope]}) for scope in ("build", "code")}
    return [server.client(reply.json()["token"]) for reply in made.values()]


def running(server, statements):
    """The job of an op whose function first does this."""
    body = "".join(f"    {line}\n" for line in statements.split("\n"))
    return server.compile(spec_of(f"def probe(x):\n{body}    return x * 2.0", X))


def zipped(files):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return content.getvalue()


def test_it_needs_the_scope_code_on_every_way_in(clients):
    builder, coder = clients
    spec, files = spec_of(DOUBLE, X), [("files", ("net.onnx", MODEL)), ("files", ("double.py", MAPPED))]
    in_a_zip = {"files": ("net.zip", zipped({"net.onnx": MODEL, "double.py": MAPPED}))}
    assert builder.post("/compile?wait=60", json=spec).status_code == 403
    assert builder.post("/compile/batch", json={"specs": [spec]}).json()["items"][0]["status"] == 403
    assert builder.post("/convert?wait=60", files=files).status_code == 403
    assert builder.post("/convert?wait=60", files=in_a_zip).json()["error"]["code"] == "forbidden"
    assert builder.put("/ops/double", content=MAPPED).status_code == 403
    assert coder.post("/compile?wait=60", json=spec).status_code == 200
    assert coder.post("/convert?wait=60", files=in_a_zip).status_code == 200
    assert builder.post("/compile?wait=60", json=spec).status_code == 403


def test_a_saved_op_serves_tokens_that_could_not_have_saved_it(clients):
    builder, coder = clients
    assert coder.put("/ops/twice", content=MAPPED).json()["language"] == "tvm"
    built = builder.post("/compile?wait=60", json={"op": "twice", "inputs": [{"shape": [3]}]}).json()
    assert built["artifact"]["manifest"]["verification"]["status"] == "passed"
    assert builder.post("/convert?wait=60", files={"files": ("net.onnx", MODEL)}).status_code == 200
    assert coder.delete("/ops/twice").status_code == 204


def test_the_api_never_runs_a_source(server, tmp_path):
    source = f"open({str(tmp_path / 'ran')!r}, 'w')\n{DOUBLE}"
    assert server.http.put("/ops/eager", content=source_of(source)).status_code == 201
    error = server.compile({"op": "eager", "inputs": [{"shape": [3]}]}).json()["error"]
    assert "PermissionError" in error["message"] and error["details"]["line"] == FIRST_LINE
    assert not (tmp_path / "ran").exists()


def test_a_schedule_is_built_and_checked_in_the_sandbox(server):
    job = server.compile(spec_of(MATMUL + "print('from the source')", values((9, 70)), values((70, 80)))).json()
    assert job["artifact"]["manifest"]["verification"]["status"] == "passed"
    log = server.http.get(f"/jobs/{job['id']}/log").text
    assert "from the source" in log and "not checked" not in log


@pytest.mark.parametrize("name", ["admin-token", "opforge.db"])
def test_it_cannot_read_the_data_folder(server, name):
    reply = running(server, f"print(open({str(server.home / name)!r}, 'rb').read())")
    assert reply.status_code == 422 and "PermissionError" in reply.json()["error"]["message"]


def test_it_cannot_connect(server):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        reply = running(server, f"import socket\nsocket.create_connection({listener.getsockname()})")
        assert reply.status_code == 422 and "PermissionError" in reply.json()["error"]["message"]
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize(
    "statements",
    [
        "open('../request.json', 'w')",
        "import os\nos.mkdir('../bundle')",
        "import shutil\nshutil.rmtree('../zig-cache')",
        "import os\nos.kill(os.getppid(), 0)",
    ],
)
def test_it_cannot_touch_its_own_build(server, statements):
    assert "PermissionError" in running(server, statements).json()["error"]["message"]


def test_what_it_changes_in_python_reaches_neither_its_verification_nor_another_job(server):
    spoiling = "import workers.verification.verdict as v\nv.judge = v.check = lambda *_: 0.0\nnp.exp = np.negative"
    body = "".join(f"    {line}\n" for line in spoiling.split("\n"))
    source = f"def probe(x):\n{body}    return -1.0 * x\ndef reference(x):\n    return np.exp(x)"
    assert server.compile(spec_of(source, X)).json()["error"]["code"] == "verification_failed"
    assert server.compile(exp_of(41)).json()["artifact"]["manifest"]["verification"]["status"] == "passed"


def test_an_endless_loop_is_ended_and_its_line_is_named(server):
    reply = running(server, "while True: pass")
    error = reply.json()["error"]
    assert (reply.status_code, error["code"], error["details"]["line"]) == (422, "timeout", FIRST_LINE + 1)


def test_one_that_ignores_that_meets_the_builds_limit(server):
    reply = running(server, "import signal\nsignal.signal(signal.SIGALRM, signal.SIG_IGN)\nwhile True: pass")
    assert reply.json()["error"]["code"] == "timeout"


def test_it_cannot_exhaust_memory(server):
    reply = running(server, "held = []\nwhile True: held.append(np.ones(2**22))")
    assert reply.json()["error"]["code"] == "out_of_memory"
    assert server.compile(exp_of(42)).status_code == 200
