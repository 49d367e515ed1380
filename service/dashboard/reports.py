"""What a pre-check's report comes to. Its job succeeds whatever it finds."""

import re

from opforge.manifest import Report

OPEN_SHAPES = re.compile(r'options\.inputs: input .*"shape": \[|options\.inputs: input .*"dims": \{')


def lacks_sizes(report: Report) -> list[str]:
    """The kinds of output whose only problem is a size that the request leaves open. A report has only messages."""
    return [kind for kind, problem in report.problems.items() if OPEN_SHAPES.match(problem)]


def verdict_of(report: Report) -> tuple[str, str]:
    """In words, and their tone."""
    if all(report.converts.values()):
        return "all converts", "good"
    if report.nodes or len(lacks_sizes(report)) < len(report.problems):
        return "found faults", "bad"
    return "needs sizes", "warn"
