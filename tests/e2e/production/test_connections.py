"""The database behind PgBouncer and through failovers, and Redis over TLS."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from kombu import pools

from opforge.errors import InputError
from service.broker import broker_answers, celery_app, send_build
from service.settings import Settings
from tests.support.building import parse_model
from tests.support.fixtures import require
from tests.support.running import PLUGIN, Server, exp_of, is_alive, kill
from tests.support.servers import PgBouncer, PostgreSQL, Redis
from tests.support.waiting import eventually

READ_ONLY, WRITABLE = (
    (f"ALTER SYSTEM SET default_transaction_read_only = {value}", "SELECT pg_reload_conf()") for value in ("on", "off")
)


def test_the_service_works_behind_pgbouncer_in_transaction_mode(postgresql, tmp_path):
    require("pgbouncer")
    model = parse_model("g (float[9] x) => (y) { y = Exp(x) }").SerializeToString()
    with PgBouncer(postgresql) as bouncer:
        url = postgresql.new_database().replace(str(postgresql.port), str(bouncer.port))
        with Server(tmp_path, OPFORGE_DATABASE_URL=url) as server, ThreadPoolExecutor(8) as pool:

            def statuses(number):
                built = server.compile(exp_of(number % 2 + 1))
                converted = server.http.post("/convert?wait=120", files={"files": ("net.onnx", model)})
                pages = (built.json()["artifact"]["url"], "/jobs", "/metrics", "/readyz", "/")
                return {reply.status_code for reply in (built, converted, *map(server.http.get, pages))}

            assert set().union(*pool.map(statuses, range(24))) == {200}
            assert [each["message"] for each in server.records() if each["level"] in ("warning", "error")] == []


def test_a_failover_gives_503_for_its_length_and_loses_no_job(tmp_path):
    require("initdb")
    with PostgreSQL() as old:
        name = old.new_database().rpartition("/")[2]
        with PostgreSQL(standby_of=old) as new:
            url = f"postgresql://opforge@/{name}?host=127.0.0.1:{old.port}&host=127.0.0.1:{new.port}"
            with Server(tmp_path, OPFORGE_DATABASE_URL=url, PYTHONPATH=PLUGIN) as server:
                running, build = server.start_hanging_build()
                queued = server.compile(exp_of(1), wait=0).json()["id"]
                old.execute(*READ_ONLY)
                eventually(lambda: server.http.get("/readyz").status_code == 503)
                kill(build[1])
                eventually(lambda: not is_alive(build[0]))
                assert server.compile(exp_of(2)).status_code == 503
                # The old primary stays up, and first in the URL.
                new.execute("SELECT pg_promote()")
                jobs = [server.job(each, wait=120) for each in (running, queued)]
                assert [(job["status"], job["attempts"]) for job in jobs] == [("succeeded", 1)] * 2
                assert server.compile(exp_of(2)).status_code == 200


def test_a_database_that_is_read_only_for_longer_than_a_lease_costs_no_attempt(tmp_path):
    require("initdb")
    with PostgreSQL() as database:
        settings = {"OPFORGE_DATABASE_URL": database.new_database(), "OPFORGE_LEASE_SECONDS": 4, "PYTHONPATH": PLUGIN}
        with Server(tmp_path, **settings) as server:
            artifact = server.compile(exp_of(1)).json()["artifact"]
            job_id, build = server.start_hanging_build()
            database.execute(*READ_ONLY)
            eventually(lambda: server.http.get("/workers").json().get("items") == [])
            replies = [server.compile(exp_of(size)) for size in (1, 2)]
            replies += [server.http.post(f"/jobs/{job_id}/cancel"), server.http.delete(f"/artifacts/{artifact['id']}")]
            replies += [server.http.post("/tokens", json={"name": "a", "scopes": ["read"]}), server.http.get("/readyz")]
            assert {(each.status_code, each.json()["error"]["code"]) for each in replies} == {
                (503, "database_unavailable")
            }
            assert server.http.get(artifact["url"]).status_code == 200
            database.execute(*WRITABLE)
            eventually(server.workers)
            kill(build[1])
            job = server.job(job_id, wait=120)
            assert (job["status"], job["attempts"]) == ("succeeded", 1)


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    """A Redis whose certificate is for `localhost` alone, and that certificate."""
    require("redis-server")
    certificate, key = (tmp_path_factory.mktemp("tls") / name for name in ("certificate.pem", "key.pem"))
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -days 1".split()  # noqa: SIM905
    command += ["-addext", "subjectAltName=DNS:localhost", "-out", certificate, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    with Redis((certificate, key)) as server:
        yield server.port, certificate


@pytest.mark.parametrize(
    ("url", "complaint"),
    [
        ("rediss://localhost:{port}", "self-signed certificate"),
        ("rediss://localhost:{port}/0;rediss://localhost:{port}/1", "self-signed certificate"),
        ("rediss://127.0.0.1:{port}/0?ssl_ca_certs={certificate}", "IP address mismatch"),
        ("rediss://localhost:{port}/0?ssl_ca_certs={certificate}", None),
        ("rediss://127.0.0.1:{port}/0?ssl_cert_reqs=none", None),
    ],
)
def test_rediss_checks_the_certificate_and_the_host_name(tls, caplog, url, complaint):
    # Kombu would share them between URLs that differ only in their options.
    pools.reset()
    app = celery_app(Settings(broker_url=url.format(port=tls[0], certificate=tls[1])))
    assert [broker_answers(app), send_build(app, "job")] == [not complaint] * 2
    assert not complaint or caplog.text.count(complaint) == 2
    # As a worker takes its messages, on the last of the URL's servers.
    with app.connection_for_read() as connection:
        for other in connection.alt[1:]:
            connection.switch(other)
        if complaint:
            with pytest.raises(Exception, match=complaint):
                connection.connect()
        else:
            assert connection.connect()


def test_a_misspelt_word_does_not_turn_the_checks_off():
    with pytest.raises(InputError, match="unknown ssl_cert_reqs"):
        celery_app(Settings(broker_url="rediss://localhost/0?ssl_cert_reqs=Required"))
