"""`to: check`: try each kind of output as far as its refusals, and report their root causes."""

import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

from opforge.errors import InputError
from opforge.manifest import RefusedNode, Report
from opforge.plugin import Format
from workers.graph.causes import Diagnosis
from workers.graph.model import Model
from workers.graph.refusals import NodesRefused

Trial = Callable[[Path], object]


def report(source: Model, model: Model, kind: Format, trials: Mapping[str, Trial], scratch: Path) -> Report:
    nodes: dict[tuple[str, str], RefusedNode] = {}
    problems, converts = {}, {}
    for to, trial in trials.items():
        (scratch / to).mkdir()
        causes = [source.missing] if source.missing else []
        try:
            trial(scratch / to)
        except InputError as error:
            causes += Diagnosis(source, model, to, kind.channels_last).root_causes(error)
        shutil.rmtree(scratch / to)
        converts[to] = not causes
        if messages := [each.message for each in causes if not isinstance(each, NodesRefused)]:
            problems[to] = ". ".join(messages)
        for node in (node for each in causes if isinstance(each, NodesRefused) for node in each.nodes):
            first = nodes.setdefault((node.name, node.type), RefusedNode(**node.model_dump()))
            first.blocks = [*(first.blocks or ()), to]
            if node.reason not in first.reason:
                first.reason += f". To {to}: {node.reason}"
    node_types = dict(sorted(model.source_types.items()))
    return Report(
        format=kind.name, converts=converts, nodes=list(nodes.values()), problems=problems, node_types=node_types
    )
