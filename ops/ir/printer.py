"""Print a graph, a module's stages or loops, and a program. The text is for people, and nothing reads it back."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from opforge.graph import Call, Graph, Program, Tensor
from opforge.plugin import Kernel
from ops.ir.control import Control
from ops.ir.dimensions import Dim, most
from ops.ir.expression_printer import ExpressionPrinter
from ops.ir.indices import Axis
from ops.ir.module import LoopFunction, Module
from ops.ir.names import Names, size_text, type_text, value_text
from ops.ir.nests import Loop, Nest
from ops.ir.stages import Stage, storage_order
from ops.ir.storage import Arena, shape_of_box

REDUCTIONS = {"add": "sum", "multiply": "product", "maximum": "max", "minimum": "min"}


def joined(lines: Iterable[str]) -> str:
    return "".join(f"{line}\n" for line in lines)


def indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"  {line}" for line in lines)


def declared(names: Names, tensor: Tensor) -> str:
    return f"{names(tensor, tensor.name)}: {type_text(tensor.dtype, tensor.shape)}"


def listed(names: Names, tensors: Iterable[Tensor | None]) -> str:
    return ", ".join(names(each, each.name) if each else "_" for each in tensors)


def graph_text(graph: Graph, kernels: Mapping[Call, Kernel]) -> str:
    return joined(_graph_lines(Names(), graph, kernels))


def _graph_lines(names: Names, graph: Graph, kernels: Mapping[Call, Kernel]) -> list[str]:
    lines = [f"input {declared(names, each)}" for each in graph.inputs]
    read = dict.fromkeys([*(each for call in graph.calls for each in call.inputs), *graph.results])
    lines += (f"constant {declared(names, each)}" for each in read if each and each.value is not None)
    for call in graph.calls:
        attrs = "".join(f", {key}={value_text(each)}" for key, each in call.attrs.items() if key != "operation")
        results = ", ".join(declared(names, each) for each in call.outputs)
        note = f"  # {kernels[call].name}" if call in kernels else ""
        lines.append(f"{results} = {call.definition.name}({listed(names, call.inputs)}{attrs}){note}")
        for body in call.bodies if isinstance(call, Control) else ():
            lines += indented(["body:", *indented(_graph_lines(names, body, kernels))])
    return [*lines, f"return {listed(names, graph.results)}"]


def stage_lines(names: Names, stage: Stage, notes: Sequence[str] = ()) -> Iterator[str]:
    name, rank = names(stage, stage.name), len(stage.shape)
    yield f"{name}: {type_text(stage.dtype, stage.shape)}" + f"  # {', '.join(notes)}" * bool(notes)
    if stage.extern:
        yield f"  extern {stage.extern.name}({', '.join(names(each, each.name) for each in stage.operands)})"
    elif stage.body:
        axes = [f"i{n}" for n in range(rank)] + [f"r{n}" for n in range(len(stage.reduce_shape))]
        printer = ExpressionPrinter(names, dict(enumerate(axes)), stage.body)
        value = printer.text(stage.body)
        if stage.combine:
            ranges = ", ".join(
                f"{axis} < {size_text(n)}" for axis, n in zip(axes[rank:], stage.reduce_shape, strict=True)
            )
            value = f"{REDUCTIONS[stage.combine]}({value} for {ranges})"
        elif stage.scan:
            value = f"running {REDUCTIONS[stage.scan.combine]}({value} along i{stage.scan.axis})"
        yield from indented([*printer.lets, f"[{', '.join(axes[:rank])}] = {value}"])


def stages_text(module: Module) -> str:
    names, lines = Names(), list[str]()

    def named(stages: Iterable[Stage]) -> str:
        return ", ".join(names(each, each.name) for each in stages)

    for stage in module.stages:
        notes = [f"order {list(stage.order)}"] * (storage_order(stage) != sorted(storage_order(stage)))
        if module.roots:
            notes.append("stored" if stage in module.roots else "fused")
        if alias := module.aliases.get(stage):
            notes.append(f"at {list(alias.corner)} of {named([alias.base])}")
        lines += stage_lines(names, stage, notes)
    lines += (f"row by row: {named(group)}" for group in module.row_groups)
    for group in module.tile_groups:
        count = group.repeats or len(group.tiles)
        lines.append(f"in {count} tiles of {list(shape_of_box(group.tiles[0]))}: {named(group.stages)}")
    return joined([*lines, f"return {named(module.outputs)}"])


def _nest_lines(names: Names, nest: Nest) -> Iterator[str]:
    axes: dict[Axis | int, str] = {block.first: f"b{n}" for n, block in enumerate(nest.blocks)}

    def ranges(letter: str, loops: Sequence[Loop]) -> str:
        axes.update({loop.axis: f"{letter}{n}" for n, loop in enumerate(loops)})
        return ", ".join(f"{axes[loop.axis]} < {size_text(loop.extent)}" for loop in loops)

    outer, inner = ranges("i", nest.loops), ranges("r", [nest.scan_loop] if nest.scan_loop else nest.reduce_loops)
    printer = ExpressionPrinter(names, axes, nest.value, *filter(None, [nest.source]))
    yield f"for {outer}:" if outer else "once:"
    if nest.combine and nest.source:
        total = f"total = {REDUCTIONS[nest.combine]}({printer.text(nest.source)} for {inner or '_ < 1'})"
        yield from indented([*printer.lets, total])
        printer.lets.clear()
    value = printer.text(nest.value)
    value = f"running {REDUCTIONS[nest.scan.combine]}({value} for {inner})" if nest.scan else value
    store = f"{printer.access(nest.output)} = {value}"
    yield from indented([*printer.lets, store])


def _function_lines(names: Names, function: LoopFunction) -> Iterator[str]:
    first, blocks = function.stages[0], function.nests[0].blocks if function.nests else ()
    rows = "".join(f", b{n} < {size_text(block.extent)} by {size_text(block.height)}" for n, block in enumerate(blocks))
    head = ", ".join(names(stage, stage.name) for stage in function.stages) + rows
    if first.extern or function.nests:
        yield f"function {head}:" + (f" extern {first.extern.name}" if first.extern else "")
    for nest in function.nests:
        yield from indented(_nest_lines(names, nest))


def _region_lines(tasks: Dim, first: Iterable[str]) -> Iterable[str]:
    """The tasks differ only in their offsets."""
    return [f"parallel, the first of {size_text(tasks)} tasks:", *indented(first)] if tasks != 1 else first


def loops_text(module: Module) -> str:
    names, lines = Names(), list[str]()
    for stage in module.stages:
        names.share(stage.buffer, names(stage, stage.name))
    for position, region in enumerate(module.regions):
        first = [line for each in region[0] for line in _function_lines(names, each)]
        lines += _region_lines(module.repeats.get(position, len(region)), first)
    return joined(lines)


def program_text(program: Program, arena: Arena | None) -> str:
    names = Names()
    lines = [f"input {declared(names, each)}" for each in program.inputs]
    lines += (f"output {declared(names, each)}" for each in program.outputs)
    shown, instructions = set[Tensor](), program.instructions
    for number, region in enumerate(program.regions):
        if own := instructions.get(number):
            lines.append(f"{own.action} {size_text(own.operand)} ({listed(names, own.buffers)})".removesuffix(" ()"))
            shown.update(own.buffers)
            continue
        calls = [f"{step.symbol}({listed(names, step.buffers)})  # {step.kernel}" for step in region.tasks[0]]
        lines += _region_lines(region.repeats or len(region.tasks), [call.removesuffix("  # ") for call in calls])
        shown.update(buffer for step in region.tasks[0] for buffer in step.buffers)
    for title, offsets in (("arena", arena.offsets), ("each thread's own", arena.local)) if arena else ():
        placed = sorted((each for each in offsets if each in shown), key=offsets.__getitem__)
        spans = [f"{offsets[each]} to {offsets[each] + most(each.nbytes)}: {names(each, each.name)}" for each in placed]
        lines += [f"{title}:", *indented(spans)] if spans else []
    return joined(lines)
