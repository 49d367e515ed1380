"""Each case means what it means in Python with NumPy: to the oracle, and in a library."""

from functools import cache

import pytest

from ops.dsl.oracle import evaluate
from tests.ops.dsl.cases import BODIES, INPUTS
from tests.ops.dsl.python import assert_agrees, ports, run_as_python, traced

NAMES, ARRAYS = ", ".join(INPUTS), list(INPUTS.values())
CASES = [
    pytest.param(group, number, id=f"{group}: {body.strip()[:70]}")
    for group, bodies in BODIES.items()
    for number, body in enumerate(bodies)
]


def source_of(group, number):
    return f"def case_{number}({NAMES}):{BODIES[group][number]}\n"


def expected(group, number):
    return run_as_python(source_of(group, number), f"case_{number}", *ARRAYS)


@pytest.fixture(scope="module")
def results(forge):
    @cache
    def of_group(group):
        """From one library, with an output for each case."""
        numbers = range(len(BODIES[group]))
        source = "".join(source_of(group, number) for number in numbers)
        source += f"def cases({NAMES}):\n    return " + ", ".join(f"case_{number}({NAMES})" for number in numbers)
        built = forge.spec(source=source, inputs=ports(*ARRAYS), verify={"required": True})
        return built(*ARRAYS)

    return of_group


@pytest.mark.parametrize(("group", "number"), CASES)
def test_oracle(group, number):
    (got,) = evaluate(traced(source_of(group, number), ports(*ARRAYS)), ARRAYS)
    assert_agrees(got, expected(group, number))


@pytest.mark.parametrize(("group", "number"), CASES)
def test_library(results, group, number):
    assert_agrees(results(group)[number], expected(group, number))
