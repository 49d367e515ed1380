"""A library for a mixed fleet is verified once for each CPU that it has code for."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from opforge.manifest import Verification

# `create` reads it.
VARIABLE = "OPFORGE_VARIANT"


@contextmanager
def asking_for(variant: str) -> Iterator[None]:
    earlier = os.environ.get(VARIABLE)
    os.environ[VARIABLE] = variant
    try:
        yield
    finally:
        if earlier is None:
            del os.environ[VARIABLE]
        else:
            os.environ[VARIABLE] = earlier


def of_every_variant(variants: Sequence[str], verify: Callable[[str], Verification]) -> Verification:
    """That of the richest, unless one could not be run. The others are run all the same, as they may fail."""
    found = {}
    for variant in variants:
        with asking_for(variant):
            found[variant] = verify(variant)
    for variant, verification in found.items():
        if verification.status != "passed":
            verification.reason = f"its code for {variant} was not run: {verification.reason}"
            return verification
    return found[variants[0]]
