"""On SQLite, a reply promises only what is on the disk."""

import httpx
from sqlalchemy import Engine, event

from service.settings import Settings
from service.store.database import connect, migrate
from tests.support.in_process import serving
from tests.support.running import exp_of

TOKEN = "an-admin-token-of-twenty-characters"
# SQLite syncs its write-ahead log at each commit only from this level of `synchronous` up.
FULL = 2


def test_a_job_a_cancel_and_a_revocation_are_synced_before_their_replies(tmp_path):
    settings, levels = Settings(home=tmp_path, admin_token=TOKEN), []
    migrate(engine := connect(settings.database_url))

    def note_level(connection):
        own = connection.connection.dbapi_connection
        if own.in_transaction and connection.engine.url == engine.url:
            levels.append(own.execute("PRAGMA synchronous").fetchone()[0])

    def synced(reply):
        assert reply.is_success and levels.pop() == FULL
        levels.clear()
        return reply

    event.listen(Engine, "commit", note_level)
    try:
        with serving(settings, engine) as port, httpx.Client(base_url=f"http://127.0.0.1:{port}", verify=False) as http:
            http.headers["Authorization"] = f"Bearer {TOKEN}"
            job = synced(http.post("/compile", json=exp_of(1))).json()
            synced(http.post("/convert", files={"files": ("net.onnx", b"bytes")}))
            synced(http.post(f"/jobs/{job['id']}/cancel"))
            token = synced(http.post("/tokens", json={"name": "a", "scopes": ["read"]})).json()
            synced(http.delete(f"/tokens/{token['id']}"))
    finally:
        event.remove(Engine, "commit", note_level)
        engine.dispose()
