"""Results go to standard output, as text or JSON. Everything else goes to standard error."""

import json
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest
from typing import Any

from pydantic_core import to_jsonable_python

MAX_NAMES_SHOWN = 5


def printable(text: object) -> str:
    """Names come from other people's files, and must steer neither a terminal nor a GitHub runner."""
    escaped = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in str(text))
    return re.sub(r"^( *)::", r"\1\\::", escaped)


def notice(*lines: str) -> None:
    for line in lines:
        print(printable(line), file=sys.stderr, flush=True)


def show(as_json: bool, value: Any, lines: Iterable[str] = ()) -> None:
    """`value` for programs, or `lines` for people."""
    for line in [json.dumps(to_jsonable_python(value), indent=2)] if as_json else map(printable, lines):
        print(line, flush=True)


def columns(rows: Iterable[Sequence[object]]) -> list[str]:
    """Never wrapped or cut, so that `grep` and `awk` work."""
    cells = [["-" if cell in (None, "") else printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def table(headings: str, rows: Iterable[Sequence[object]], if_empty: str) -> list[str]:
    body = list(rows)
    return columns([headings.upper().split(), *body]) if body else [if_empty]


def moment(iso: str | None) -> str | None:
    return iso and re.sub(r"\.\d+\+00:00$", "Z", iso)


def tensor(port: Mapping[str, Any]) -> str:
    pairs = zip_longest(port.get("shape", ["..."]), port.get("axes") or ())
    sizes = (name or ("?" if size is None else str(size)) for size, name in pairs)
    return f"{port['dtype']}[{', '.join(sizes)}]"


def describe_bundle(manifest: Mapping[str, Any]) -> list[str]:
    rows = [
        (side[:-1], f"{port['name']}: {tensor(port)}{' at most' if port.get('bounded') else ''}")
        for side in ("inputs", "outputs")
        for port in manifest.get(side, ())
    ]
    for each in manifest.get("dims", ()):
        rows.append(
            ("dimension", ("{name}: {min} to {max}" + ", in steps of {step}" * (each["step"] > 1)).format_map(each))
        )
    if state := manifest.get("state"):
        rows.append(
            ("state", f"{state[0]['name']}: {tensor(state[0])}" + f", and {len(state) - 1} more" * (len(state) > 1))
        )
    rows += [(key, manifest[key]) for key in ("target", "library", "model", "weights") if key in manifest]
    if found := manifest.get("verification"):
        how = f"against {found.get('oracle')}" + (f", under {found['emulator']}" if "emulator" in found else "")
        rows.append(("verified", how if found["status"] == "passed" else f"no: {found.get('reason')}"))
    if profile := manifest.get("profile"):
        ours = profile.get("with_our_schedules")
        rows.append(
            ("time", f"{profile['microseconds']:,.1f} us on one thread" + ", with its own schedule" * bool(ours))
        )
        rows += [("time", f"{ours['microseconds']:,.1f} us on one thread, with our schedules")] if ours else []
    if accuracy := manifest.get("accuracy"):
        rows += _accuracy_rows(accuracy)
    return [f"  {line}" for line in columns(rows)]


def _accuracy_rows(accuracy: Mapping[str, Any]) -> list[tuple[str, str]]:
    rows = [("accuracy", f"against the source, on {accuracy['samples']} samples of {accuracy['data']}")]
    figures = "{name}: cosine {cosine:.6f}, largest error {max_error:.3g}, same top-1 {top1_agreement:.1%}"
    rows += [("accuracy", figures.format_map(each)) for each in accuracy["outputs"]]
    if "top1" in accuracy:
        rows.append(("top-1", f"{accuracy['top1']:.1%}, and the source's is {accuracy['source_top1']:.1%}"))
    return rows + [("in float", _few(accuracy["float_nodes"]))] * bool(accuracy["float_nodes"])


def describe_nodes(nodes: Sequence[Mapping[str, Any]], most: int | None = None) -> list[str]:
    """Those with one cause come together, with all that they block."""
    groups: dict[tuple[str, str, str], list[Mapping[str, Any]]] = {}
    for node in nodes:
        groups.setdefault((node["type"], node["reason"], ", ".join(node.get("blocks") or ())), []).append(node)
    lines = []
    for (node_type, reason, kinds), members in list(groups.items())[:most]:
        lines.append(f"  {_few([node['name'] for node in members])} ({node_type}): {reason}")
        outputs = list(dict.fromkeys(name for node in members for name in node.get("outputs") or ()))
        blocked = [f"the output{'s' * (len(outputs) > 1)} {_few(outputs)}"] * bool(outputs) + [kinds] * bool(kinds)
        lines += [f"    blocks {', to '.join(blocked)}"] if blocked else []
    is_short = len(groups) > (most or len(groups)) or any(len(each) > MAX_NAMES_SHOWN for each in groups.values())
    return lines + [f"  --json lists all {len(nodes)} nodes"] * is_short


def _few(names: Sequence[str]) -> str:
    rest = len(names) - MAX_NAMES_SHOWN
    return ", ".join(names[:MAX_NAMES_SHOWN]) + (f" and {rest} more" if rest > 0 else "")
