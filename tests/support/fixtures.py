"""PostgreSQL and Redis for tests. Outside CI, a test that needs one is skipped where it is not installed."""

import os

import pytest

from tests.support.servers import PostgreSQL, Redis, program


def require(name):
    if not program(name) and not os.environ.get("CI"):
        pytest.skip(f"needs {name}")


@pytest.fixture(scope="session")
def postgresql():
    require("initdb")
    with PostgreSQL() as server:
        yield server


@pytest.fixture(scope="session")
def redis():
    require("redis-server")
    with Redis() as server:
        yield server


@pytest.fixture
def real_servers(postgresql, redis):
    """The settings for an empty database and an empty broker."""
    return {"OPFORGE_DATABASE_URL": postgresql.new_database(), "OPFORGE_BROKER_URL": redis.new_broker()}
