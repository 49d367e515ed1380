"""`to: check`: try each kind of output as far as its refusals, and report them all."""

import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

from opforge.errors import InputError
from opforge.manifest import RefusedNode, Report
from workers.converters.model import Model
from workers.converters.refusals import NodesRefused


def report(model: Model, format_name: str, trials: Mapping[str, Callable[[Path], object]], scratch: Path) -> Report:
    nodes: dict[tuple[str, str], RefusedNode] = {}
    problems, converts = {}, {}
    for kind, trial in trials.items():
        (scratch / kind).mkdir()
        converts[kind] = False
        try:
            trial(scratch / kind)
            converts[kind] = True
        except NodesRefused as refusal:
            for node in refusal.nodes:
                first = nodes.setdefault((node.name, node.type), node.model_copy(update={"blocks": []}))
                first.blocks = [*(first.blocks or ()), kind]
        except InputError as error:
            problems[kind] = error.message
        shutil.rmtree(scratch / kind)
    node_types = dict(sorted(model.source_types.items()))
    return Report(
        format=format_name, converts=converts, nodes=list(nodes.values()), problems=problems, node_types=node_types
    )
