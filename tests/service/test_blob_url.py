"""What OPFORGE_BLOB_URL may be. The tests on a real store are in tests/e2e/production."""

import pytest

from opforge.errors import InputError
from service.store.bucket import Bucket
from tests.support.object_store import ENVIRONMENT


@pytest.fixture(autouse=True)
def credentials(monkeypatch):
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize(
    ("url", "complaint"),
    [
        ("https://store.example.com/bucket", "names no bucket"),
        ("s3://", "names no bucket"),
        ("s3://127.0.0.1:9000/bucket", "names no bucket"),
        ("s3://key:hunter/2@bucket", "must hold no credentials"),
        ("s3://bucket?endpoint=http://key:hunter2%40127.0.0.1", "must hold no credentials"),
        ("s3://bucket?secret=hunter2", "unknown option"),
        ("s3://bucket/a/../b", "its prefix"),
        ("s3://bucket?endpoint=127.0.0.1:9000", "the endpoint is no URL"),
        ("s3://bucket?region=no+where", "the region"),
    ],
)
def test_a_wrong_url_is_explained_and_not_quoted(url, complaint):
    with pytest.raises(InputError, match=f"OPFORGE_BLOB_URL: .*{complaint}") as refusal:
        Bucket(url)
    assert "hunter" not in str(refusal.value)


def test_a_place_is_the_same_however_it_is_spelt_or_reached():
    assert Bucket("s3://bucket//a/b/?endpoint=http://127.0.0.1:9000&region=eu-west-1").url == "s3://bucket/a/b"
