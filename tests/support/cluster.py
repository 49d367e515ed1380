"""Several API processes and workers on one database and one broker. The APIs share no files with the workers."""

import itertools
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import httpx

from tests.support.running import Client, Command
from tests.support.servers import free_port
from tests.support.waiting import eventually


class _Balancer(httpx.HTTPTransport):
    """Sends each request to the next API that takes a connection."""

    def __init__(self, ports: list[int]) -> None:
        super().__init__(limits=httpx.Limits(max_connections=None, max_keepalive_connections=0))
        self._ports, self._turns = ports, itertools.count()

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        first = next(self._turns) % len(self._ports)
        for port in self._ports[first:] + self._ports[:first]:
            request.url = request.url.copy_with(port=port)
            with suppress(httpx.ConnectError):
                return super().handle_request(request)
        raise httpx.ConnectError("no API is up")


class Cluster(Client):
    def __init__(self, folder: Path, apis: int = 2, workers: int = 2, **settings: Any) -> None:
        self.folder, self.token = folder, secrets.token_urlsafe()
        self.settings = settings | {"OPFORGE_ADMIN_TOKEN": self.token}
        self.database_url = settings["OPFORGE_DATABASE_URL"]
        self.ports = [free_port() for _ in range(apis)]
        self.url = f"http://127.0.0.1:{self.ports[0]}"
        self.http = self.client(self.token)
        self.started: list[Command] = []
        self.apis = [self._api(port) for port in self.ports]
        self.hosts = [self.new_worker() for _ in range(workers)]

    def client(self, token: str) -> httpx.Client:
        headers = {"Authorization": f"Bearer {token}"}
        return httpx.Client(base_url=self.url, headers=headers, timeout=150, transport=_Balancer(self.ports))

    def _start(self, home: str, *arguments: str, **settings: Any) -> Command:
        self.started.append(Command(self.folder / home, *arguments, **self.settings | settings))
        return self.started[-1]

    def _api(self, port: int) -> Command:
        return self._start(f"api{port}", "serve", "--port", str(port), "--workers", "0")

    def new_worker(self, **settings: Any) -> Command:
        return self._start("workers", "worker", **settings)

    def restart_the_dead(self) -> None:
        self.apis = [
            api if api.process.poll() is None else self._api(port)
            for api, port in zip(self.apis, self.ports, strict=True)
        ]
        self.hosts = [host if host.process.poll() is None else self.new_worker() for host in self.hosts]

    def host_of(self, worker: dict[str, Any]) -> Command | None:
        return next((host for host in self.hosts if worker["name"].startswith(f"worker{host.process.pid}.")), None)

    def wait_until_whole(self) -> None:
        """Until every API listens, and each worker is live."""
        eventually(lambda: all("curl" in api.log.read_text() for api in self.apis), seconds=200)
        eventually(lambda: set(map(self.host_of, self.workers())) == set(self.hosts), seconds=200)

    def __enter__(self) -> Self:
        try:
            self.wait_until_whole()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for command in self.started:
            if command.process.poll() is None:
                command.kill()
