"""The commands of a deployment."""

import signal

from tests.support.cluster import Cluster
from tests.support.running import PLUGIN, Command, descendants, eventually, exp_of, is_alive


def status(home, *arguments, **settings):
    return Command(home, *arguments, **settings).process.wait(60)


def test_workers_that_come_and_go(tmp_path, real_servers):
    assert status(tmp_path, "migrate", **real_servers) == 0
    with Cluster(tmp_path, apis=1, workers=0, PYTHONPATH=PLUGIN, OPFORGE_DRAIN_SECONDS=1, **real_servers) as cluster:
        special = cluster.compile({"op": "acme.twice", "inputs": [{"shape": [4]}]}, wait=0).json()
        assert special["blocked"]["code"] == "no_workers"
        assert status(tmp_path, "worker", "--check", **real_servers) == 1

        with cluster.new_worker(PYTHONPATH=""):
            assert cluster.compile(exp_of(4)).status_code == 200
            assert status(tmp_path, "worker", "--check", **real_servers) == 0
            assert cluster.job(special["id"])["blocked"]["details"] == {"plugins": ["acme"]}
            assert "needs the plugin acme" in cluster.http.get(f"/jobs/{special['id']}/log").text

        worker = cluster.new_worker()
        assert cluster.job(special["id"], wait=120)["status"] == "succeeded"
        job_id, _ = cluster.start_hanging_build()
        processes = descendants(worker.process.pid)
        worker.process.send_signal(signal.SIGTERM)
        assert worker.process.wait(60) == 0
        eventually(lambda: not any(map(is_alive, processes)))
        job = cluster.job(job_id)
        assert (job["status"], job["attempts"]) == ("queued", 0), "it outlasted the drain, which is not its fault"
        assert status(tmp_path, "worker", "--check", **real_servers) == 1
