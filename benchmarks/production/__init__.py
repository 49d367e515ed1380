"""The service under load and faults, on a PostgreSQL and a Redis that it starts on loopback."""

import tempfile
from pathlib import Path

from benchmarks.production import chaos, listing, load, streaming
from tests.support.cluster import Cluster
from tests.support.servers import PostgreSQL, Redis


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, PostgreSQL(durable=True) as postgresql, Redis() as redis:

        def cluster(apis: int, workers: int) -> Cluster:
            urls = {"OPFORGE_DATABASE_URL": postgresql.new_database(), "OPFORGE_BROKER_URL": redis.new_broker()}
            return Cluster(Path(folder), apis, workers, **urls)

        with cluster(apis=2, workers=2) as service:
            load.two_workers(service)
            load.waiting_clients(service)
            chaos.measure(service, postgresql, redis)
        few, many = cluster(apis=1, workers=0), cluster(apis=1, workers=0)
        with few, many:
            streaming.measure(many)
            listing.measure(few, many)
