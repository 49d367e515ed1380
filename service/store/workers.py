"""Which workers are up, and with which toolchains."""

import time

from sqlalchemy import Connection, bindparam, exists, select

from service.store.database import upsert
from service.store.models import Worker

_is_live = Worker.live_until > bindparam("now")
_last_seen = select(Worker.name).order_by(Worker.seen_at.desc()).limit(1).correlate(None).scalar_subquery()
# A hit must come from a live worker's toolchain or, when none is up, from the last one seen.
CURRENT_TOOLCHAINS = select(Worker.toolchain).where(
    _is_live | (~exists().where(_is_live).correlate(None) & (Worker.name == _last_seen))
)


def announce(connection: Connection, name: str, toolchain: str, live_seconds: float) -> None:
    values = {"toolchain": toolchain, "seen_at": time.time(), "live_until": time.time() + live_seconds}
    connection.execute(
        upsert(connection, Worker)
        .values(name=name, **values)
        .on_conflict_do_update(index_elements=["name"], set_=values)
    )


def live_names(connection: Connection, seen_since: float = 0) -> set[str]:
    return set(
        connection.scalars(select(Worker.name).where(_is_live, Worker.seen_at >= seen_since), {"now": time.time()})
    )
