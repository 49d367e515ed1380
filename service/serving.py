"""`opforge serve`: the API, beside its workers."""

import hashlib
import resource
import shlex
import socket
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType

import uvicorn
from fastapi import FastAPI
from sqlalchemy import Engine

from opforge.client.settings import TOKEN_FILE, URL_FILE
from opforge.errors import InputError
from service.settings import Settings
from service.startup import prepare, running_workers
from service.stopping import Stop
from service.store import clock, tokens, workers
from service.store.models import DEFAULT_PROJECT

WORKER_START_SECONDS = 120
# For the last replies, once the time to drain is over.
SHUTDOWN_SECONDS = 3
# A proxy keeps an idle connection for a minute, and would send a request into one that we are closing.
KEEP_ALIVE_SECONDS = 75
MAX_OPEN_FILES = 2**16


class _Server(uvicorn.Server):
    def __init__(self, app: FastAPI, stop: Stop) -> None:
        super().__init__(uvicorn.Config(app, access_log=False, log_config=None, timeout_keep_alive=KEEP_ALIVE_SECONDS))
        self._stop = stop

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._stop.on_signal(sig)

    async def on_tick(self, counter: int) -> bool:
        if self._stop.is_asked:
            self.config.timeout_graceful_shutdown = int(self._stop.seconds_left) + SHUTDOWN_SECONDS
            self.should_exit = True
        return await super().on_tick(counter)


def serve(host: str, port: int, worker_count: int) -> None:
    settings, engine = prepare()
    listener = _bind(host, port)
    # The same names after a restart, so that the workers from before it stop counting as live at once.
    place = hashlib.sha256(f"{settings.home}{listener.getsockname()}".encode()).hexdigest()[:6]
    names = [f"serve{number}@{socket.gethostname()}-{place}" for number in range(worker_count)]
    with engine.connect() as connection:
        started = clock.now(connection)
    with running_workers(settings, engine, names) as stop:
        from service.api.app import create_app  # Loads TVM, while the workers do too.

        _make_room_for_uploads(settings)
        server = _Server(create_app(settings, engine, stop), stop)
        token = _admin_token(settings, engine)
        _wait_for_workers(engine, names, started, stop)
        if not stop.is_asked:
            listener.listen()
            url = _url(host, listener.getsockname()[1])
            with _published(url, settings.home / URL_FILE):
                _greet(url, worker_count, *token)
                server.run([listener])
            stop.drain()


def _make_room_for_uploads(settings: Settings) -> None:
    """They are spooled in the data folder, as /tmp is often memory. Each holds a descriptor, as each client does."""
    spool = settings.home / "spool"
    spool.mkdir(exist_ok=True)
    tempfile.tempdir = str(spool)
    allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(allowed, min(most, MAX_OPEN_FILES)), most))


def _wait_for_workers(engine: Engine, names: Sequence[str], since: float, stop: Stop) -> None:
    """Until they have published their toolchain, a hit could come from an older one."""
    deadline = time.monotonic() + WORKER_START_SECONDS
    while time.monotonic() < deadline:
        with engine.connect() as connection:
            up = {worker.name for worker in workers.live(connection) if worker.seen_at >= since}
        if up.issuperset(names) or stop.is_asked:
            return
        time.sleep(0.05)
    raise InputError("no_workers", "the workers did not start; their log above has the cause")


def _bind(host: str, port: int) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        problem = f"cannot listen on {host}:{port} ({error.strerror}); use another --host or --port"
        raise InputError("bad_setting", problem) from None
    return listener


def _admin_token(settings: Settings, engine: Engine) -> tuple[str, str]:
    """Where the admin token is, and how a shell gets it. The first start makes one."""
    if settings.admin_token:
        return "OPFORGE_ADMIN_TOKEN", "$OPFORGE_ADMIN_TOKEN"
    path = settings.home / TOKEN_FILE
    secret = path.read_text().strip() if path.exists() else ""
    with engine.begin() as connection:
        token = tokens.find(connection, secret)
        if token is None or token.revoked_at:
            secret = tokens.new_secret()
            path.unlink(missing_ok=True)
            path.touch(mode=0o600, exist_ok=False)
            path.write_text(secret + "\n")
            tokens.add(connection, DEFAULT_PROJECT, secret, "admin", ["admin"])
    return str(path), f"$(cat {shlex.quote(str(path))})"


def _url(host: str, port: int) -> str:
    address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"


@contextmanager
def _published(url: str, path: Path) -> Iterator[None]:
    """Clients on this machine find the service by it, and send the saved token nowhere else."""
    with suppress(OSError):  # A full disk must not keep the service from starting.
        path.write_text(url)
    try:
        yield
    finally:
        with suppress(OSError):
            if path.read_text() == url:
                path.unlink()


def _greet(url: str, worker_count: int, token_place: str, token_in_shell: str) -> None:
    spec = '{"op": "exp", "inputs": [{"shape": [1000]}]}'
    headers = f'-H "Authorization: Bearer {token_in_shell}" -H "Accept: application/zip"'
    print(f"opforge is at {url}, with {worker_count} worker{'s' * (worker_count != 1)}. Ctrl-C stops it.")
    print(f"The admin token is in {token_place}. Try:\n")
    print(f"curl --fail -o exp.zip {headers} -d '{spec}' '{url}/compile?wait=60'\n", flush=True)
