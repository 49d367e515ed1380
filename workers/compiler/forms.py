"""The forms that a compilation passes through: how each is printed, and how it is verified."""

from collections.abc import Callable
from dataclasses import dataclass

from opforge.graph import Graph
from ops.dsl.printer import traced_text
from ops.ir import printer, verifier
from ops.ir.module import Module
from workers.compiler.compilation import Compilation
from workers.graph.model import Model
from workers.graph.printer import model_text


@dataclass(frozen=True)
class Form:
    text: Callable[[Compilation], str]
    verify: Callable[[Compilation], None] = lambda c: None


def _source_text(c: Compilation) -> str:
    if isinstance(c.source, Model):
        return model_text(c.source)
    return printer.graph_text(c.source, {}) if isinstance(c.source, Graph) else traced_text(c.source)


def _of_parts(text: Callable[[Module], str], verify: Callable[[Module], None]) -> Form:
    """A plugin's device keeps its graph."""

    def all_text(c: Compilation) -> str:
        assert c.partition is not None
        return "\n".join(
            f"# part {number}, on {(part.module.target if part.module else c.target).device}\n"
            + (text(part.module) if part.module else printer.graph_text(part.graph, c.partition.kernels))
            for number, part in enumerate(c.parts)
        )

    def verify_all(c: Compilation) -> None:
        for module in filter(None, (part.module for part in c.parts)):
            verify(module)

    return Form(all_text, verify_all)


def _programs_text(c: Compilation) -> str:
    return "\n".join(
        f"# for {each.target.name}\n" * (len(c.variants) > 1) + printer.program_text(each.program, each.arena)
        for each in c.variants
    )


def _verify_programs(c: Compilation) -> None:
    for each in c.variants:
        verifier.verify_program(each.program, each.arena)


def _files_text(c: Compilation) -> str:
    files = sorted(file for folder in (c.scratch / "work", c.folder) for file in folder.iterdir() if file.is_file())
    # A profile's timings would change the manifest's size.
    return "".join(f"{f.parent.name}/{f.name}: {f.stat().st_size} bytes\n" for f in files if f.name != "manifest.json")


SOURCE = Form(_source_text)
GRAPH = Form(lambda c: printer.graph_text(c.graph, c.kernels), lambda c: verifier.verify_graph(c.graph))
PARTS = _of_parts(lambda module: printer.graph_text(module.graph, module.kernels), verifier.verify_part)
STAGES = _of_parts(printer.stages_text, verifier.verify_stages)
LOOPS = _of_parts(printer.loops_text, verifier.verify_loops)
PROGRAM = Form(_programs_text, _verify_programs)
FILES = Form(_files_text)
