"""Time requests with a client that costs little itself."""

import http.client
import json
import time
from typing import Any

from tests.support.cluster import Cluster


class Connection(http.client.HTTPConnection):
    """To a cluster's first API."""

    def __init__(self, cluster: Cluster) -> None:
        super().__init__("127.0.0.1", cluster.ports[0], timeout=300)
        self._headers = {"Authorization": f"Bearer {cluster.token}"}

    def ask(self, path: str, body: Any = None) -> None:
        self.request("POST" if body else "GET", path, body and json.dumps(body).encode(), self._headers)

    def answer(self) -> bytes:
        reply = self.getresponse()
        content = reply.read()
        assert reply.status < 300, content
        return content

    def call(self, path: str, body: Any = None) -> Any:
        self.ask(path, body)
        return json.loads(self.answer())

    def seconds(self, path: str, body: Any = None) -> float:
        start = time.perf_counter()
        self.ask(path, body)
        self.answer()
        return time.perf_counter() - start
