"""The store on SQLite and, where their servers are installed, the service on PostgreSQL and Redis."""

import io
import os
import shutil
import socket
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import func, select

from opforge import OpforgeError
from service.store import blobs, jobs
from service.store.database import connect, migrate
from service.store.models import Base, Chunk
from tests.building import parse_model
from tests.service.running import Server, eventually, exp_of


def program(name):
    folders = [*map(str, Path("/usr/lib/postgresql").glob("*/bin")), os.environ["PATH"]]
    found = shutil.which(name, path=os.pathsep.join(folders))
    if not found and not os.environ.get("CI"):
        pytest.skip(f"needs {name}")
    return found


@pytest.fixture(scope="module")
def postgresql_url():
    initdb, pg_ctl = program("initdb"), program("pg_ctl")
    with tempfile.TemporaryDirectory() as folder:
        # PostgreSQL refuses to run as root.
        user = "nobody" if os.geteuid() == 0 else None
        if user:
            shutil.chown(folder, user)

        def run(*command):
            subprocess.run(
                [*command, "-D", f"{folder}/data"], user=user, cwd=folder, check=True, stdout=subprocess.DEVNULL
            )

        run(initdb, "--username=opforge", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync")
        run(pg_ctl, "start", "-l", "log", "-o", f"-k {folder} -c listen_addresses= -c fsync=off")
        yield f"postgresql://opforge@/postgres?host={folder}"
        run(pg_ctl, "stop", "-m", "immediate")


@pytest.fixture
def redis_url(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    log = tmp_path / "redis.log"
    log.touch()
    with subprocess.Popen(
        [program("redis-server"), "--bind", "127.0.0.1", "--port", str(port), "--logfile", log], cwd=tmp_path
    ) as redis:
        eventually(lambda: "Ready to accept" in log.read_text())
        yield f"redis://127.0.0.1:{port}/0"
        redis.kill()


@pytest.fixture(params=["sqlite", "postgresql"])
def engine(request, tmp_path):
    engine = connect(
        f"sqlite:///{tmp_path}/test.db" if request.param == "sqlite" else request.getfixturevalue("postgresql_url")
    )
    migrate(engine)
    yield engine
    with engine.begin() as connection:
        for table in reversed(Base.metadata.sorted_tables):
            connection.execute(table.delete())
    engine.dispose()


def test_the_migrations_give_the_models_schema(engine):
    migrate(engine)
    with engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Base.metadata) == []


def test_a_job_is_claimed_once_and_only_its_last_claim_ends_it(engine):
    with engine.begin() as connection:
        job, is_new = jobs.enqueue(connection, "compile", "key", {}, {}, None)
        assert (is_new, jobs.enqueue(connection, "compile", "key", {}, {}, None)) == (True, (job, False))
        lapsed = jobs.claim(connection, job["id"], lease_seconds=-1)
        assert jobs.claim(connection, job["id"], 60) is None
        jobs.recover_lapsed(connection, max_attempts=3)
        current = jobs.claim(connection, job["id"], 60)
        jobs.fail(connection, lapsed, OpforgeError("late", "from a worker that was given up on"))
        assert not jobs.renew(connection, lapsed, 60)
        assert jobs.succeed(connection, current, "artifact")
        assert jobs.enqueue(connection, "compile", "key", {}, {}, None)[1]


def test_blobs_stream_by_chunks_and_go_when_nothing_needs_them(engine, monkeypatch):
    data = os.urandom(2 * blobs.CHUNK_BYTES + 5)
    content = blobs.Content.of(io.BytesIO(data))
    for _ in range(2):
        blobs.write(engine, content, io.BytesIO(data))
    stream = blobs.open_blob(engine, content)
    assert stream.read() == data
    stream.seek(blobs.CHUNK_BYTES - 3)
    assert stream.read(9) == data[blobs.CHUNK_BYTES - 3 :][:9]

    def chunks_after_clean_up():
        blobs.delete_unreferenced(engine)
        with engine.connect() as connection:
            return connection.scalar(select(func.count()).select_from(Chunk))

    assert chunks_after_clean_up() == 3
    monkeypatch.setattr(blobs, "UNREFERENCED_SECONDS", -1)
    with engine.begin() as connection:
        job, _ = jobs.enqueue(connection, "convert", "key", {}, {"net.onnx": content}, None)
    assert chunks_after_clean_up() == 3
    with engine.begin() as connection:
        jobs.cancel(connection, job["id"])
    assert chunks_after_clean_up() == 0


def test_the_service_runs_on_postgresql_and_redis(tmp_path, postgresql_url, redis_url):
    with Server(
        tmp_path / "home", workers=2, OPFORGE_DATABASE_URL=postgresql_url, OPFORGE_BROKER_URL=redis_url
    ) as server:
        with ThreadPoolExecutor(20) as pool:
            replies = [reply.json() for reply in pool.map(server.compile, [exp_of(5)] * 20)]
        assert len({job["id"] for job in replies if not job["cached"]}) == 1
        assert server.compile(exp_of(5)).json()["cached"]
        model = parse_model("g (float[4] x) => (y) { y = Relu(x) }").SerializeToString()
        artifact = server.http.post("/convert?wait=120", files={"files": ("a.onnx", model)}).json()["artifact"]
        assert len(server.http.get(artifact["url"]).content) == artifact["size"]
        assert server.http.get("/artifacts?shape=4").json()["items"] == [artifact]
        assert server.http.get("/jobs/%00").status_code == 404
        assert "opforge_artifacts 2.0" in server.http.get("/metrics").text
    assert not list((tmp_path / "home").glob("*.db"))
    assert "WARNING" not in server.log.read_text()
