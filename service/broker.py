"""The Celery app. A message only wakes a worker: the database is the truth, and says which job is next."""

import json
import logging
import time
from queue import Empty
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

from celery import Celery
from kombu.transport import TRANSPORT_ALIASES
from kombu.transport import sqlalchemy as sql_transport
from kombu.utils.url import parse_ssl_cert_reqs

from opforge.errors import InputError
from service.settings import Settings

BUILD_TASK = "opforge.build"
QUEUE = "opforge"
SQLITE_SCHEME = "polled"
# After a failure no message is sent for this long, so that requests do not each wait for a dead broker.
PAUSE_SECONDS = 5
TLS_CHECKS = {"ssl_cert_reqs": "required", "ssl_check_hostname": "true"}

log = logging.getLogger(__name__)


class _SqliteChannel(sql_transport.Channel):
    def _get(self, queue: str) -> Any:
        """Kombu's own takes a write lock to find the queue empty, and keeps every message for ever."""
        oldest = f"SELECT min(id) FROM {self.message_tablename}"
        with self.session.bind.begin() as connection:
            if connection.exec_driver_sql(oldest).scalar() is not None:
                take = f"DELETE FROM {self.message_tablename} WHERE id = ({oldest}) RETURNING payload"
                for (payload,) in connection.exec_driver_sql(take).all():
                    return json.loads(payload)
        raise Empty


class _SqliteTransport(sql_transport.Transport):
    Channel = _SqliteChannel
    polling_interval = 0.02


TRANSPORT_ALIASES[SQLITE_SCHEME] = f"{__name__}:_SqliteTransport"


def _is_sqlite(settings: Settings) -> bool:
    return settings.broker_url.removeprefix("sqla+").startswith("sqlite:")


def _checking_certificates(url: str) -> str:
    """Left to itself, Kombu accepts any certificate."""
    parts = urlsplit(url)
    if parts.scheme != "rediss":
        return url
    options = TLS_CHECKS | dict(parse_qsl(parts.query))
    try:
        parse_ssl_cert_reqs(options["ssl_cert_reqs"])
    except KeyError:
        problem = 'OPFORGE_BROKER_URL has an unknown ssl_cert_reqs; use "required" or "none"'
        raise InputError("bad_setting", problem) from None
    return parts._replace(query=urlencode(options)).geturl()


def prepare_broker(settings: Settings) -> None:
    """Kombu makes its tables on first use, and two processes that do so at once collide."""
    app = celery_app(settings)
    if _is_sqlite(settings):
        with app.connection_for_write() as connection:
            connection.default_channel.queue_declare(QUEUE)
            connection.default_channel.session.connection().exec_driver_sql("PRAGMA journal_mode=WAL")


def celery_app(settings: Settings) -> Celery:
    app = Celery("opforge", set_as_current=False)
    app.conf.update(
        broker_url=";".join(map(_checking_certificates, settings.broker_url.split(";"))),
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        broker_paused_until=0,
        task_default_queue=QUEUE,
        task_ignore_result=True,
        task_publish_retry=False,
        # A message is acknowledged when it arrives, so this cancels nothing, and only spares a warning.
        worker_cancel_long_running_tasks_on_connection_loss=True,
        worker_prefetch_multiplier=1,
        worker_enable_remote_control=False,
        worker_hijack_root_logger=False,
        worker_redirect_stdouts=False,
    )
    if _is_sqlite(settings):
        app.conf.update(broker_url=f"{SQLITE_SCHEME}+{settings.broker_url.removeprefix('sqla+')}")
    elif settings.broker_url.startswith("redis"):
        app.conf.update(broker_transport_options={"max_retries": 0, "socket_connect_timeout": 2, "socket_timeout": 5})
    return app


def send_build(app: Celery, job_id: str) -> bool:
    """Idle workers also look for jobs every second, so a message that is not sent costs only that."""
    if time.monotonic() < app.conf.broker_paused_until:
        return False
    try:
        app.send_task(BUILD_TASK, (job_id,))
    except Exception as error:  # Each transport has its own errors.
        app.conf.broker_paused_until = time.monotonic() + PAUSE_SECONDS
        log.warning("the broker did not take job %s: %s", job_id, error, extra={"job": job_id})
        return False
    return True


def broker_answers(app: Celery) -> bool:
    try:
        with app.connection_for_write() as connection:
            connection.ensure_connection(max_retries=0).default_channel.queue_declare(QUEUE)
    except Exception as error:
        log.warning("the broker does not answer: %s", error)
        return False
    return True
