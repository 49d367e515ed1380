import pytest

from service.store.database import connect, migrate
from tests.support.cluster import Cluster
from tests.support.fixtures import postgresql, real_servers, redis  # noqa: F401 - fixtures
from tests.support.openapi import Reference
from tests.support.running import PLUGIN, Server


@pytest.fixture(scope="module")
def server(request, tmp_path_factory):
    """With `--cluster`, each request goes to the other of two APIs. Replies are held to the OpenAPI document."""
    folder, settings = tmp_path_factory.mktemp("home"), {"PYTHONPATH": PLUGIN, "OPFORGE_MAX_UPLOAD_BYTES": 10**7}
    if not request.config.getoption("cluster"):
        with Server(folder, workers=2, **settings) as running:
            Reference.watching(running.http)
            yield running
        return
    database, broker = (
        request.getfixturevalue("postgresql").new_database(),
        request.getfixturevalue("redis").new_broker(),
    )
    with Cluster(folder, OPFORGE_DATABASE_URL=database, OPFORGE_BROKER_URL=broker, **settings) as cluster:
        Reference.watching(cluster.http)
        yield cluster
    assert not list(cluster.folder.rglob("*.db"))
    assert not [record for each in cluster.started for record in each.records() if "exc_info" in record]


@pytest.fixture(params=["sqlite", "postgresql"])
def empty_engine(request, tmp_path):
    is_sqlite = request.param == "sqlite"
    engine = connect(
        f"sqlite:///{tmp_path}/test.db" if is_sqlite else request.getfixturevalue("postgresql").new_database()
    )
    yield engine
    engine.dispose()


@pytest.fixture
def engine(empty_engine):
    migrate(empty_engine)
    return empty_engine
