"""What the commands share, and the worker's own."""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from pydantic import ValidationError
from sqlalchemy import Engine
from sqlalchemy.exc import ArgumentError, DBAPIError, OperationalError

from opforge.errors import InputError
from service import storage
from service.broker import prepare_broker
from service.logs import configure_logging
from service.settings import Settings
from service.stopping import Stop
from service.store import tokens, workers
from service.store.database import connect, migrate
from service.store.errors import StoreFault, WrongStore, cause_of
from service.store.folders import use_bucket
from service.store.models import DEFAULT_PROJECT
from service.supervisor import Supervisor
from service.upkeep import Upkeep

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
DATABASE_START_SECONDS = 10


@contextmanager
def plain_errors() -> Iterator[None]:
    """A wrong setting ends the command with one line."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    except ValidationError as error:
        sys.exit("\n".join(f"opforge: OPFORGE_{str(each['loc'][0]).upper()}: {each['msg']}" for each in error.errors()))
    except (ArgumentError, DBAPIError) as error:
        sys.exit(f"opforge: cannot open the database; check OPFORGE_DATABASE_URL: {cause_of(error)}")
    except StoreFault as error:
        sys.exit(f"opforge: cannot use the object store of OPFORGE_BLOB_URL: {error.cause}")
    except (InputError, WrongStore, OSError) as error:
        sys.exit(f"opforge: {error}")


def prepare(check_store: bool = True) -> tuple[Settings, Engine]:
    settings = Settings()
    configure_logging(settings)
    settings.home.mkdir(mode=0o700, parents=True, exist_ok=True)
    engine = connect(settings.database_url)
    use_bucket(engine, settings.blob_url)
    _wait_for_database(engine)
    migrate(engine)
    if check_store:
        storage.check(engine)
    prepare_broker(settings)
    return settings, engine


def _wait_for_database(engine: Engine) -> None:
    """After a power cut it may start later than we do. The next use reports one that never does."""
    deadline = time.monotonic() + DATABASE_START_SECONDS
    while engine.dialect.name != "sqlite" and time.monotonic() < deadline:
        with suppress(OperationalError), engine.connect():
            return
        time.sleep(0.5)


@contextmanager
def running_workers(settings: Settings, engine: Engine, names: Sequence[str]) -> Iterator[Stop]:
    """With the upkeep. The block's end waits for them, which is until a signal has come and they have drained."""
    stop, upkeep, ended = Stop(settings.drain_seconds), Upkeep(settings, engine), threading.Event()
    for number in STOP_SIGNALS:
        signal.signal(number, stop.on_signal)
    supervisor = Supervisor(names, stop, upkeep.bury)
    supervisor.start()
    upkeep.start(ended)
    try:
        yield stop
    except BaseException:
        stop.now()
        raise
    finally:
        # In steps, since a signal that another thread took is handled only when this one wakes.
        while supervisor.is_alive():
            supervisor.join(0.2)
        ended.set()


def work(concurrency: int) -> None:
    names = [f"worker{os.getpid()}.{number}@{socket.gethostname()}" for number in range(concurrency)]
    with running_workers(*prepare(), names):
        pass


def make_admin_token(name: str) -> str:
    secret = tokens.new_secret()
    with prepare(check_store=False)[1].begin() as connection:
        tokens.add(connection, DEFAULT_PROJECT, secret, name, ["admin"])
    return secret


def check_workers() -> None:
    host = socket.gethostname()
    with connect(Settings().database_url).connect() as connection:
        live = [worker.name for worker in workers.live(connection) if worker.host == host]
    if not live:
        raise InputError("no_workers", f"no worker on {host} is live")
    print(*live, sep="\n")
