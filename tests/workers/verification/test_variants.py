import os

from workers.verification.variants import VARIABLE, asking_for


def test_the_variant_that_was_asked_for_before_is_restored(monkeypatch):
    monkeypatch.delenv(VARIABLE, raising=False)
    with asking_for("outer"):
        with asking_for("inner"):
            assert os.environ[VARIABLE] == "inner"
        assert os.environ[VARIABLE] == "outer"
    assert VARIABLE not in os.environ
