"""Saved ops and batches on PostgreSQL, whose locks and order of text are not SQLite's."""

from concurrent.futures import ThreadPoolExecutor

from tests.support.running import Command, Server, exp_of
from tests.support.saved_ops import batch, convert, scaling


def test_saved_ops_and_a_full_queue(tmp_path, real_servers):
    with Server(tmp_path, workers=0, OPFORGE_MAX_WAITING_JOBS=2, **real_servers) as server:
        with ThreadPoolExecutor(8) as pool:
            replies = pool.map(lambda n: server.http.put(f"/ops/op{n}", content=scaling("Contested", n)), range(8))
            assert sorted(reply.status_code for reply in replies) == [201] + [409] * 7

        items = batch(server, [exp_of(1), exp_of(2), exp_of(3), exp_of(1)], wait=0).json()["items"]
        assert [item["status"] for item in items] == [202, 202, 429, 202]
        for item in items[:2]:
            server.http.post(f"/jobs/{item['job']['id']}/cancel")

        with Command(tmp_path, "worker", **real_servers):
            built = convert(server, "Contested")
            server.http.put("/ops/unrelated", content=scaling("Other", 2))
            again = convert(server, "Contested")
    assert (again["cached"], again["artifact"]["id"]) == (True, built["artifact"]["id"])
