"""Starting, stopping and restarting the service."""

import os
import signal
import sqlite3

import pytest

from tests.support.running import PLUGIN, Command, Server, descendants, eventually, exp_of, is_alive


def test_accepted_jobs_finish_after_a_restart_even_if_their_messages_are_lost(tmp_path):
    with Server(tmp_path, workers=0) as server:
        kept, dropped = (server.compile(exp_of(size), wait=0).json()["id"] for size in (1, 2))
        server.http.post(f"/jobs/{dropped}/cancel")
        assert server.http.get("/readyz").status_code == 503
        assert server.job(kept)["blocked"]["code"] == "no_workers"
        for path in ("log", "bundle"):
            assert "no live worker can take this job" in server.http.get(f"/jobs/{kept}/{path}").text
    with sqlite3.connect(tmp_path / "broker.db") as broker:
        assert broker.execute("DELETE FROM kombu_message").rowcount == 2
    with Server(tmp_path, workers=0) as server, Command(tmp_path, "worker"):
        assert server.job(kept, wait=120)["status"] == "succeeded"
        assert (server.job(dropped)["status"], server.job(dropped)["attempts"]) == ("cancelled", 0)


def test_ctrl_c_leaves_no_process_and_the_job_runs_again(tmp_path):
    with Server(tmp_path, PYTHONPATH=PLUGIN) as server:
        job_id, build = server.start_hanging_build()
        processes = descendants(server.process.pid)
        assert set(build) < set(processes)
        assert server.stop() == 0
        eventually(lambda: not any(map(is_alive, processes)), seconds=10)
        assert "Traceback" not in server.log.read_text()
    with Server(tmp_path) as server:
        job = server.job(job_id, wait=120)
        assert (job["status"], job["attempts"]) == ("succeeded", 1)


def test_a_killed_workers_job_is_tried_again_a_bounded_number_of_times(tmp_path):
    with Server(tmp_path, PYTHONPATH=PLUGIN, OPFORGE_LEASE_SECONDS=3, OPFORGE_MAX_ATTEMPTS=2) as server:
        job_id, _ = server.start_hanging_build()
        for attempt in (1, 2):
            build = server.hanging_processes(job_id, attempt)
            os.kill(descendants(server.process.pid)[0], signal.SIGKILL)
            eventually(lambda build=build: not any(map(is_alive, build)))
        assert server.job(job_id, wait=120)["error"]["code"] == "worker_lost"
        processes = descendants(server.process.pid)
        server.process.kill()
        eventually(lambda: not any(map(is_alive, processes)))


def test_a_build_has_a_deadline(tmp_path):
    with Server(tmp_path, PYTHONPATH=PLUGIN, OPFORGE_BUILD_TIMEOUT_SECONDS=4) as server:
        job_id, build = server.start_hanging_build()
        assert server.job(job_id, wait=120)["error"]["code"] == "timeout"
        eventually(lambda: not any(map(is_alive, build)))


def test_another_toolchain_is_a_miss_and_the_last_one_serves_while_none_is_up(tmp_path):
    answers = []
    for settings in ({}, {"PYTHONPATH": PLUGIN}, {"workers": 0}):
        with Server(tmp_path, **settings) as server:
            job = server.compile(exp_of(3)).json()
            answers.append((job["cached"], "plugin:acme" in job["artifact"]["manifest"]["toolchain"]))
    assert answers == [(False, False), (False, True), (True, True)]


def test_it_starts_in_a_project_with_packages_of_the_same_names(tmp_path):
    for package in ("ops", "service", "workers", "migrations"):
        (tmp_path / package).mkdir()
        (tmp_path / package / "__init__.py").write_text("raise SystemExit('the wrong package')")
    token = "any format, if long enough ~!"
    with Server(
        tmp_path / "home", cwd=tmp_path, PYTHONPATH=".", OPFORGE_ADMIN_TOKEN=token, OPFORGE_HOST_TARGET="aarch64"
    ) as server:
        assert server.compile(exp_of(4)).json()["artifact"]["target"] == "aarch64"
        assert not (server.home / "admin-token").exists()


@pytest.mark.parametrize(
    ("setting", "complaint"),
    [
        ({"OPFORGE_ADMIN_TOKEN": "hunter2"}, "OPFORGE_ADMIN_TOKEN: "),
        ({"OPFORGE_DATABASE_URL": "nonsense"}, "check OPFORGE_DATABASE_URL"),
        ({"OPFORGE_HOST_TARGET": "z80"}, "use one of x86-64-v2"),
    ],
)
def test_a_bad_setting_is_one_line(tmp_path, setting, complaint):
    with Command(tmp_path, "serve", "--port", "0", "--workers", "0", **setting) as command:
        assert command.process.wait(60) == 1
    (line,) = command.log.read_text().splitlines()
    assert complaint in line
    assert "hunter2" not in line
