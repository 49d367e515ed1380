"""Check how the steps of a config are joined, and put them in an order that they can run in."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from importlib.util import find_spec
from itertools import takewhile
from typing import Any, TypeVar

from opforge.errors import InputError, invalid, nearest
from opforge.plugin import Registry
from opforge.steps import PipelineStep, Transform, is_image
from ops.pipeline_steps import reads_of
from workers.pipelines.config import Entry, Wiring
from workers.pipelines.settings import checked, within

VIDEO = "input.video_path"
SOURCES = ("input.image", "input.fn", VIDEO)
# PaddleCV's steps that name no model, and what they hand their work to.
ELSEWHERE = {"InformationExtractionOp": "PaddleNLP", "SentimentAnalysisOp": "PaddleNLP", "TTSOp": "PaddleSpeech"}
# The steps whose crops a value is given for, outermost first. Each is one depth of lists.
Levels = tuple[str, ...]
Named = TypeVar("Named", PipelineStep, Transform)


@dataclass
class Node:
    """A step as a config uses it."""

    name: str
    step: PipelineStep
    inputs: list[str]
    settings: dict[str, Any]
    # How deep in lists each input lies, and how deep the step is called.
    depths: list[int] = field(default_factory=list)
    depth: int = 0


def key_of(full_key: str) -> str:
    return full_key.partition(".")[2]


def look_up(name: str, known: Mapping[str, Named], noun: str) -> Named:
    if name not in known and name in ELSEWHERE:
        problem = f"{name} hands its work to {ELSEWHERE[name]}, and names no model that could be converted"
        raise InputError("unknown_step", f"{problem}; remove it, and pass the records to that library", {"step": name})
    if name not in known:
        guesses = nearest(name, known)
        hint = f"did you mean {', '.join(guesses)}? " if guesses else ""
        problem = f'there is no {noun} "{name[:100]}"; {hint}GET /steps lists them'
        raise InputError("unknown_step", problem, {"step": name[:100], "nearest": guesses})
    for module in (module for module in known[name].needs if not find_spec(module)):
        problem = f"{name} needs {module}, which the worker lacks; install opforge[pipelines] there"
        raise InputError("unknown_step", problem, {"step": name})
    return known[name]


def given_keys(nodes: Iterable[Node]) -> list[str]:
    """Those that a run must give beside its images. JSON holds no pixels."""
    keys = (key for node in nodes for key in node.inputs if key.startswith("input.") and key not in SOURCES)
    return [key for key in dict.fromkeys(keys) if key_of(key) and not is_image(key_of(key))]


def ordered_nodes(entries: Sequence[Entry], registry: Registry) -> list[Node]:
    """The output step, if there is one, is last."""
    nodes: dict[str, Node] = {}
    for position, entry in enumerate(entries):
        with within(f"MODEL[{position}]"):
            step = look_up(entry.type, registry.steps, "step")
            with within(entry.type):
                wiring = checked(Wiring, entry.settings)
                if wiring.name in (*nodes, "input"):
                    raise invalid("bad_config", "name", f'"{wiring.name}" is taken; give each step its own name')
        nodes[wiring.name] = Node(wiring.name, step, wiring.Inputs, wiring.model_extra or {})
    outputs = [node for node in nodes.values() if node.step.kind == "output"]
    if len(outputs) > 1:
        problem = f'"{outputs[0].name}" and "{outputs[1].name}" are both outputs'
        raise invalid("bad_config", "MODEL", f"{problem}; keep one, and list all that you want in its Inputs")
    order = [node for node in _in_order(nodes) if node.step.kind != "output"] + outputs
    sources = [*SOURCES, *given_keys(order)]
    levels: dict[str, Levels] = dict.fromkeys(sources, ())
    for node in order:
        with within(f"{node.name}.Inputs"):
            _check_written(node, [*sources, *(f"{n.name}.{key}" for n in order for key in n.step.writes)])
            node.depths = [len(levels[each]) for each in node.inputs]
            if node.step.kind == "output":
                _check_drawn(node)
            else:
                _check_reads(node)
                written = _written_levels(node, [levels[each] for each in node.inputs])
                levels |= {f"{node.name}.{key}": own for key, own in written.items()}
    return order


def _in_order(nodes: Mapping[str, Node]) -> list[Node]:
    sources = {name: [each.partition(".")[0] for each in node.inputs] for name, node in nodes.items()}
    try:
        return [nodes[name] for name in TopologicalSorter(sources).static_order() if name in nodes]
    except CycleError as error:
        cycle = error.args[1]
        problem = f"the steps {' -> '.join(cycle)} form a cycle; change the Inputs of one"
        raise invalid("cycle", "MODEL", problem, steps=cycle) from None


def _check_written(node: Node, written: list[str]) -> None:
    for key in (key for key in node.inputs if key not in written):
        source = key.partition(".")[0]
        choices = [each for each in written if each.startswith(f"{source}.")] or nearest(key, written) or written
        raise InputError("unknown_key", f'no step writes "{key}"; use one of {", ".join(choices)}', {"key": key})


def _check_reads(node: Node) -> None:
    """By position, as in PaddleCV."""
    reads, given = reads_of(node.step), node.inputs
    wanted = f"{node.step.name} reads {', '.join(reads)}"
    if not sum(reads.values()) <= len(given) <= len(reads):
        raise InputError("missing_key", f"{wanted}, and {len(given)} are given; list one key for each, in that order")
    for read, key in zip(reads, given, strict=False):
        if is_image(read) != is_image(key_of(key)) or (read == key_of(VIDEO)) != (key == VIDEO):
            raise InputError("bad_config", f'{wanted}, and "{key}" is in the place of {read}; list them in that order')


def _check_drawn(node: Node) -> None:
    """By name, as an output's Inputs may hold any more."""
    given = {"image", *map(key_of, node.inputs)}
    for key in (key for key, is_required in reads_of(node.step).items() if is_required and key not in given):
        problem = f"{node.step.name} draws {key}; add it from a step that writes it"
        raise InputError("missing_key", problem, {"key": key})


def _written_levels(node: Node, given: list[Levels]) -> dict[str, Levels]:
    """Those of each key that it writes. This sets its depth."""
    if node.step.crops == "joins":
        shared = tuple(names[0] for names in takewhile(lambda names: len(set(names)) == 1, zip(*given, strict=False)))
        node.depth = len(shared)
        return dict.fromkeys(node.step.writes, shared)
    own = _own_levels(node, given)
    return _selected_levels(node, given) if node.step.crops == "selects" else dict.fromkeys(node.step.writes, own)


def _selected_levels(node: Node, given: list[Levels]) -> dict[str, Levels]:
    """The crops that it keeps are a set of their own, and each still has the crops that were made of it."""
    read = dict(zip(reads_of(node.step), given, strict=False))
    among = next((levels for key, levels in read.items() if is_image(key)), given[0])
    if not among:
        problem = f"{node.step.name} selects among crops, and is given none"
        raise InputError("bad_config", f"{problem}; read from a step that makes them, such as BboxCropOp")
    node.depth = len(among) - 1
    return {key: (*among[:-1], node.name, *read.get(key, ())[len(among) :]) for key in node.step.writes}


def _own_levels(node: Node, given: list[Levels]) -> Levels:
    deepest = max(given, key=len)
    for key, levels in zip(node.inputs, given, strict=True):
        if deepest[: len(levels)] != levels:
            problem = f'"{key}" belongs to the crops of {levels[-1]}, and another key to those of {deepest[-1]}'
            raise InputError("bad_config", f"{problem}; read from one set of crops")
    called = deepest[:-1] if node.step.crops in ("gathers", "batches") else deepest
    node.depth = len(called)
    if called and node.step.remembers:
        problem = f"{node.step.name} follows whole frames, and these keys belong to the crops of {called[-1]}"
        raise InputError("bad_config", f"{problem}; read from a step that is given the frame")
    return {"makes": (*deepest, node.name), "gathers": called}.get(node.step.crops, deepest)
