import pytest

from tests.support.building import Forge


def pytest_addoption(parser):
    parser.addoption(
        "--cluster", action="store_true", help="serve the API's tests from two APIs on PostgreSQL and Redis"
    )


@pytest.fixture(scope="session")
def forge(tmp_path_factory):
    return Forge(tmp_path_factory.mktemp("forge"))
