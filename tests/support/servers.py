"""PostgreSQL, PgBouncer and Redis, each in a folder of its own and on a free port of loopback."""

import itertools
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Self

import psycopg
import redis

from tests.support.waiting import eventually

# PostgreSQL and PgBouncer refuse to run as root.
USER = "nobody" if os.geteuid() == 0 else None


def program(name: str) -> str | None:
    """Debian keeps PostgreSQL's programs and PgBouncer off the path."""
    folders = [
        *map(str, sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)),
        os.environ["PATH"],
        "/usr/sbin",
    ]
    return shutil.which(name, path=os.pathsep.join(folders))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class _Daemon:
    """It keeps its port and its data across `stop` and `start`."""

    def __init__(self) -> None:
        self.folder, self.port = Path(tempfile.mkdtemp()), free_port()

    def start(self) -> None:
        raise NotImplementedError

    def stop(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        shutil.rmtree(self.folder)


class PostgreSQL(_Daemon):
    def __init__(self, durable: bool = False, standby_of: "PostgreSQL | None" = None) -> None:
        super().__init__()
        self.url = f"postgresql://opforge@127.0.0.1:{self.port}"
        if USER:
            shutil.chown(self.folder, USER)
        self._options = f"-k {self.folder} -h 127.0.0.1 -p {self.port} -c fsync={'on' if durable else 'off'}"
        self._numbers = itertools.count()
        if standby_of:
            self._run("pg_basebackup", "-d", f"{standby_of.url}/postgres", "-R", "--checkpoint=fast", "--no-sync")
        else:
            self._run("initdb", "--username=opforge", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync")

    def _run(self, name: str, *arguments: str) -> None:
        command = [program(name) or name, *arguments, "-D", f"{self.folder}/data"]
        subprocess.run(command, user=USER, cwd=self.folder, check=True, stdout=subprocess.DEVNULL)

    def start(self) -> None:
        self._run("pg_ctl", "start", "-l", "log", "-o", self._options)

    def stop(self) -> None:
        """As a crash does, with no checkpoint."""
        if (self.folder / "data" / "postmaster.pid").exists():
            self._run("pg_ctl", "stop", "-m", "immediate")

    def new_database(self) -> str:
        """The URL of an empty one."""
        name = f"opforge{next(self._numbers)}"
        self.execute(f"CREATE DATABASE {name}")
        return f"{self.url}/{name}"

    def execute(self, *statements: str) -> None:
        with psycopg.connect(f"{self.url}/postgres", autocommit=True) as connection:
            for statement in statements:
                connection.execute(statement)


class _Listener(_Daemon):
    command: list[str]

    def start(self) -> None:
        self._process = subprocess.Popen(self.command, cwd=self.folder, stdout=subprocess.DEVNULL)
        eventually(self._answers)

    def _answers(self) -> bool:
        with suppress(ConnectionError), socket.create_connection(("127.0.0.1", self.port)):
            return True
        return False

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()


class PgBouncer(_Listener):
    """In transaction mode. Its few connections take turns, so no client keeps one."""

    def __init__(self, server: PostgreSQL) -> None:
        super().__init__()
        (self.folder / "users").write_text('"opforge" ""\n')
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={server.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = trust\nauth_file = users\n"
            "pool_mode = transaction\ndefault_pool_size = 3\nserver_round_robin = 1\n"
        )
        self.folder.chmod(0o755)
        self.command = [program("pgbouncer"), "--quiet", *(["--user", USER] if USER else []), "pgbouncer.ini"]


class Redis(_Listener):
    """It saves nothing, so a restart loses every message. With a certificate and its key, it speaks only TLS."""

    def __init__(self, tls: tuple[Path, Path] | None = None) -> None:
        super().__init__()
        self._numbers = itertools.count()
        self.command = ["redis-server", "--bind", "127.0.0.1", "--databases", "256", "--save", ""]
        if tls:
            self.command += ["--port", "0", "--tls-port", str(self.port), "--tls-auth-clients", "no"]
            self.command += ["--tls-cert-file", str(tls[0]), "--tls-key-file", str(tls[1])]
        else:
            self.command += ["--port", str(self.port)]

    def flush(self) -> None:
        with redis.Redis("127.0.0.1", self.port) as client:
            client.flushall()

    def new_broker(self) -> str:
        """The URL of an empty one."""
        return f"redis://127.0.0.1:{self.port}/{next(self._numbers)}"
