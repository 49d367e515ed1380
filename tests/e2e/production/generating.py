"""Settings for generated tests. They repeat themselves, unless WIDER asks for that many times more, drawn afresh."""

import os

from hypothesis import HealthCheck, settings

WIDER = int(os.environ.get("WIDER", "0"))


def examples(count):
    return settings(
        max_examples=count * (WIDER or 1),
        derandomize=not WIDER,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        print_blob=True,
    )
