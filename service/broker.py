"""The Celery app. A message carries only a job's id: the database is the truth."""

import json
import logging
from queue import Empty
from typing import Any

from celery import Celery
from kombu.transport import TRANSPORT_ALIASES
from kombu.transport import sqlalchemy as sql_transport

from service.settings import Settings

BUILD_TASK = "opforge.build"
QUEUE = "opforge"
SQLITE_SCHEME = "polled"

log = logging.getLogger(__name__)


class _SqliteChannel(sql_transport.Channel):
    def _get(self, queue: str) -> Any:
        """Kombu's own takes a write lock to find the queue empty, and keeps every message for ever."""
        oldest = f"SELECT min(id) FROM {self.message_tablename}"
        with self.session.bind.begin() as connection:
            if connection.exec_driver_sql(oldest).scalar() is not None:
                taken = connection.exec_driver_sql(
                    f"DELETE FROM {self.message_tablename} WHERE id = ({oldest}) RETURNING payload"
                )
                for (payload,) in taken.all():
                    return json.loads(payload)
        raise Empty


class _SqliteTransport(sql_transport.Transport):
    Channel = _SqliteChannel
    polling_interval = 0.02


TRANSPORT_ALIASES[SQLITE_SCHEME] = f"{__name__}:_SqliteTransport"


def _is_sqlite(settings: Settings) -> bool:
    return settings.broker_url.removeprefix("sqla+").startswith("sqlite:")


def prepare_broker(settings: Settings) -> None:
    """Kombu makes its tables on first use, and two processes that do so at once collide."""
    if _is_sqlite(settings):
        with celery_app(settings).connection_for_write() as connection:
            connection.default_channel.queue_declare(QUEUE)
            connection.default_channel.session.connection().exec_driver_sql("PRAGMA journal_mode=WAL")


def celery_app(settings: Settings) -> Celery:
    app = Celery("opforge", set_as_current=False)
    app.conf.update(
        broker_url=settings.broker_url,
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        task_default_queue=QUEUE,
        task_ignore_result=True,
        task_publish_retry=False,
        worker_prefetch_multiplier=1,
        worker_enable_remote_control=False,
        worker_hijack_root_logger=False,
        worker_redirect_stdouts=False,
    )
    if _is_sqlite(settings):
        app.conf.update(broker_url=f"{SQLITE_SCHEME}+{settings.broker_url.removeprefix('sqla+')}")
    elif settings.broker_url.startswith("redis"):
        app.conf.update(broker_transport_options={"max_retries": 0, "socket_connect_timeout": 2})
    return app


def send_build(app: Celery, job_id: str) -> bool:
    try:
        app.send_task(BUILD_TASK, (job_id,))
    except Exception as error:  # Each transport has its own errors.
        log.warning("the broker did not take job %s, so an idle worker will send it again: %s", job_id, error)
        return False
    return True
