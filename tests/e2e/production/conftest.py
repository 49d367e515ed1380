"""Slow tests, on real servers and with faults. `make test-production` runs them."""

from tests.support.fixtures import postgresql, real_servers, redis  # noqa: F401 - fixtures
