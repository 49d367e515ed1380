"""What differs between two artifacts."""

import difflib
import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Row

from opforge.manifest import Manifest, Verification
from service.dashboard.filters import FILTERS, counted, duration

MAX_FACT_CHARACTERS, MAX_NODES = 300, 200
# The values of a request that are shown whole, however they nest.
WHOLE = ("shape", "value", "mean", "std", "outputs")


@dataclass(frozen=True)
class Side:
    artifact: Row[Any]
    manifest: Manifest
    uploads: Mapping[str, str]

    @property
    def key(self) -> dict[str, str]:
        """All that decides a hit but the source, by the path of each value."""
        request = {key: value for key, value in self.manifest.request.items() if key != "source"}
        facts = dict(_flat(request, ""))
        facts |= {f"file {name}": sha256 for name, sha256 in self.uploads.items()}
        return facts | {f"toolchain {name}": version for name, version in self.manifest.toolchain.items()}

    @property
    def seconds(self) -> float | None:
        return self.manifest.profile.microseconds / 1e6 if self.manifest.profile else None


@dataclass(frozen=True)
class Measure:
    """`better` is the position of the side that is, and `remark` says by how much."""

    title: str
    texts: list[str | None]
    better: int | None
    remark: str


def _flat(value: Any, path: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, each in value.items():
            yield from _flat(each, f"{path}.{key}".removeprefix("."))
    elif isinstance(value, list) and not path.startswith("attrs.") and path.rpartition(".")[2] not in WHOLE:
        for position, each in enumerate(value):
            yield from _flat(each, f"{path}[{position}]")
    else:
        yield path, json.dumps(value, ensure_ascii=False)


def _short(text: str | None) -> str | None:
    return text and text[:MAX_FACT_CHARACTERS] + "…" * (len(text) > MAX_FACT_CHARACTERS)


def key_differences(first: Side, second: Side) -> dict[str, list[str | None]]:
    keys = first.key, second.key
    pairs = {name: [each.get(name) for each in keys] for name in keys[0] | keys[1]}
    return {name: list(map(_short, pair)) for name, pair in pairs.items() if pair[0] != pair[1]}


def source_difference(first: Side, second: Side) -> str:
    old, new = (side.manifest.request.get("source", "").splitlines(keepends=True) for side in (first, second))
    return "".join(difflib.unified_diff(old, new, "A", "B"))


def _measure(title: str, values: list[Any], write: Callable[[Any], str], word: str = "", sign: int = 1) -> Measure:
    """The lower is better, or with a `sign` of -1 the higher. With a `word`, the remark is their ratio."""
    texts = [None if each is None else write(each) for each in values]
    if None in texts or texts[0] == texts[1]:
        return Measure(title, texts, None, "")
    ratio = f"{max(values) / min(values):.2f}\N{MULTIPLICATION SIGN} {word}" if word and min(values) > 0 else "better"
    return Measure(title, texts, int(sign * values[1] < sign * values[0]), ratio)


def _verification(found: Verification) -> str:
    used = "" if found.tolerance_used is None else f", within {100 * found.tolerance_used:.3g}% of its tolerance"
    return f"Passed against {found.oracle}{used}" if found.status == "passed" else "Not run"


def _accuracy(manifests: list[Manifest]) -> Iterator[Measure]:
    accuracies = [each.accuracy for each in manifests]
    outputs = [{output.name: output for output in each.outputs} if each else {} for each in accuracies]
    for name in outputs[0] | outputs[1]:
        pair = [each.get(name) for each in outputs]
        yield _measure(f"Cosine of {name}", [x and x.cosine for x in pair], "{:.6f}".format, sign=-1)
        yield _measure(f"Largest error of {name}", [x and x.max_error for x in pair], "{:.3g}".format, "smaller")
        yield _measure(f"Same top-1 of {name}", [x and x.top1_agreement for x in pair], "{:.1%}".format, sign=-1)
    yield _measure("Top-1 on the labels", [each and each.top1 for each in accuracies], "{:.1%}".format, sign=-1)
    # Each has its own data, oracle and tolerance, so neither is the better.
    data = [f"{counted(each.samples, 'sample')} of {each.data}" if each else None for each in accuracies]
    yield Measure("Measured on", data, None, "")
    yield Measure("Verification", [_verification(each.verification) for each in manifests], None, "")


def measures(first: Side, second: Side) -> dict[str, list[Measure]]:
    """By topic. Those that neither side has are left out."""
    sides, manifests, size = [first, second], [first.manifest, second.manifest], FILTERS["size"]
    topics = {
        "Speed": [
            _measure("A run", [each.seconds for each in sides], duration, "faster"),
            _measure("The build", [each.artifact.build_seconds for each in sides], duration, "faster"),
        ],
        "Size": [
            _measure("The zip", [each.artifact.size for each in sides], size, "smaller"),
            _measure("Weights' file", [each.weights_bytes for each in manifests], size, "smaller"),
            _measure("Working memory", [each.arena_bytes for each in manifests], size, "smaller"),
            _measure("State", [each.state_bytes for each in manifests], size, "smaller"),
        ],
        "Accuracy": list(_accuracy(manifests)),
    }
    return {topic: [each for each in found if any(each.texts)] for topic, found in topics.items()}


def node_times(first: Side, second: Side) -> list[Measure]:
    """Of the groups of fused nodes that both profiles have, the largest change first."""
    times = [Counter[tuple[str, ...]](), Counter[tuple[str, ...]]()]
    for side, nanoseconds in zip((first, second), times, strict=True):
        for kernel in side.manifest.profile.kernels if side.manifest.profile else ():
            nanoseconds[tuple(kernel.nodes)] += round(kernel.microseconds * 1000)
    shared = sorted(times[0].keys() & times[1].keys(), key=lambda each: (-abs(times[0][each] - times[1][each]), each))
    pairs = ((", ".join(nodes), [each[nodes] / 1e9 for each in times]) for nodes in shared[:MAX_NODES])
    return [_measure(title, seconds, duration, "faster") for title, seconds in pairs]


def kernel_differences(first: Side, second: Side) -> dict[str, list[str]]:
    """The nodes that both have, and for which they chose different kernels."""
    old, new = ({each.node: each.kernel for each in side.manifest.kernels or ()} for side in (first, second))
    return dict([(node, [old[node], new[node]]) for node in old if new.get(node, old[node]) != old[node]][:MAX_NODES])
