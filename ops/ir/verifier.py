"""What must hold of a graph, a module and a program after any pass. The tests check it after each."""

from collections import defaultdict
from collections.abc import Iterable

from opforge.graph import Graph, Program, Tensor
from ops.ir.control import Control
from ops.ir.expressions import Expr, loads, subexpressions
from ops.ir.module import Module
from ops.ir.stages import Stage
from ops.ir.storage import ALIGNMENT, Arena

SAME_DTYPES = {"add", "subtract", "multiply", "divide", "maximum", "minimum", "multiply_add"}


class InvalidIR(Exception):
    """A pass has a fault."""


def require(holds: object, name: str, problem: str) -> None:
    if not holds:
        raise InvalidIR(f'"{name}" {problem}')


def verify_graph(graph: Graph) -> None:
    known = set(graph.inputs)
    for call in graph.calls:
        for tensor in filter(None, call.inputs):
            require(tensor in known or tensor.value is not None, call.name, f'reads "{tensor.name}" before it is made')
        for tensor in call.outputs:
            require(tensor not in known and tensor.value is None, tensor.name, "is made twice")
            known.add(tensor)
    for control in (call for call in graph.calls if isinstance(call, Control)):
        for body in control.bodies:
            takes, given = ([x and (x.shape, x.dtype) for x in side] for side in (body.inputs, control.inputs))
            require(takes == given and len(body.outputs) == len(control.outputs), control.name, "does not fit a body")
            verify_graph(body)
    for tensor in graph.results:
        require(tensor in known or tensor.value is not None, tensor.name, "is a result that nothing makes")
    for tensor in (each for call in graph.calls for each in call.inputs if each and each.value is not None):
        fits = tensor.value is not None and (tensor.value.shape, tensor.value.dtype) == (tensor.shape, tensor.dtype)
        require(fits, tensor.name, "has a value of another shape or dtype")


def verify_part(module: Module) -> None:
    """An accelerator's part may read what the device has kept, which is none of its inputs."""
    graph, made = module.graph, {tensor for call in module.graph.calls for tensor in call.outputs}
    read = (each for call in graph.calls for each in call.inputs if each and each.value is None and each not in made)
    verify_graph(graph if module.max_buffers is None else Graph(tuple(read), graph.calls, graph.outputs))
    for call in graph.calls:
        require(call in module.kernels, call.name, "has no kernel")


def _verify_expressions(name: str, roots: Iterable[Expr], foreign_leaves: set[str]) -> None:
    for node in subexpressions(*roots):
        require(node.op not in foreign_leaves, name, f"has the leaf {node.op} of another form")
        if node.op == "where":
            require(node.args[0].dtype == "bool", name, f"has a condition of {node.args[0].dtype}")
        operands = node.args[1:] if node.op == "where" else node.args if node.op in SAME_DTYPES else ()
        require(all(each.dtype == node.dtype for each in operands), name, f"mixes dtypes in {node.op}")


def verify_stages(module: Module) -> None:
    known = set[Stage]()
    for stage in module.stages:
        rank = len(stage.shape)
        require(stage not in known, stage.name, "is listed twice")
        require(sorted(stage.order) == list(range(rank)), stage.name, f"has the order {stage.order}")
        require(bool(stage.body) != bool(stage.extern), stage.name, "needs either a body or an extern kernel")
        require(stage.combine or not stage.reduce_shape, stage.name, "has axes to reduce, and no way to")
        for source in (*stage.operands, *(read.data for read in stage.reads)):
            require(source in known or not (source.body or source.extern), stage.name, "reads a later stage")
        for read in stage.reads:
            require(len(read.args) == len(read.data.shape), stage.name, f'reads "{read.data.name}" at another rank')
        _verify_expressions(stage.name, filter(None, [stage.body]), {"index", "load", "reduced"})
        axes = (node.data for node in subexpressions(*filter(None, [stage.body])) if node.op == "axis")
        require(max(axes, default=-1) < rank + len(stage.reduce_shape), stage.name, "uses an axis that it lacks")
        known.add(stage)
    if module.roots:
        _verify_storage(module)


def _verify_storage(module: Module) -> None:
    roots = module.roots
    require(list(roots) == [stage for stage in module.stages if stage in roots], "roots", "are out of order")
    for stage in module.outputs:
        require(stage in roots or not stage.size, stage.name, "is an output that is not stored")
    finished = [reduction for reduction in roots.values() if reduction]
    require(len(finished) == len(set(finished)), "roots", "compute a reduction twice")
    for piece, alias in module.aliases.items():
        ends = zip(alias.corner, piece.shape, alias.base.shape, strict=True)
        require(all(0 <= start <= extent - size for start, size, extent in ends), piece.name, "lies outside its base")
        require(piece.dtype == alias.base.dtype, piece.name, "lies in a base of another dtype")
        require(alias.base not in module.aliases, piece.name, "lies in a base that has no buffer of its own")
    for group in module.tile_groups:
        for stage in group.stages[:-1]:
            is_private = module.readers[stage] <= set(group.stages) and stage not in module.outputs
            require(is_private, stage.name, "is computed in tiles, and read outside them")


def verify_loops(module: Module) -> None:
    """No access may leave its buffer."""
    for function in module.functions():
        name = function.stages[0].name
        for nest in function.nests:
            values = list(filter(None, (nest.value, nest.source)))
            _verify_expressions(name, values, {"axis", "read"})
            require(bool(nest.combine) == bool(nest.source), name, "has half of a reduction")
            require(nest.output.buffer.value is None, name, "writes to a constant")
            for access in (nest.output, *loads(*values)):
                address, buffer = access.address, access.buffer
                problem = f'reaches from {address.low} to {address.high} in "{buffer.name}", of {buffer.size} elements'
                require(address.low >= 0 and address.high < buffer.size, name, problem)


def verify_program(program: Program, arena: Arena | None) -> None:
    """Buffers that are alive together share no bytes."""
    if arena is None:
        return
    outside = {*program.inputs, *program.outputs, *(driver.state for driver in program.drivers)}
    times = defaultdict[Tensor, list[int]](list)
    in_order = (step for at in range(len(program.steps)) for task in program.tasks_at(at) for step in task)
    for time, step in enumerate(in_order):
        for buffer in (each for each in step.buffers if each.value is None and each not in outside):
            require(buffer in arena.offsets or buffer in arena.local, buffer.name, "has no place")
            times[buffer].append(time)
    for offsets in (arena.offsets, arena.local):
        alive = list[Tensor]()
        for buffer in (each for each in times if each in offsets and each.nbytes):
            start = offsets[buffer]
            require(start % ALIGNMENT == 0, buffer.name, "is not aligned")
            alive = [each for each in alive if times[each][-1] >= times[buffer][0]]
            for other in alive:
                is_apart = offsets[other] + other.nbytes <= start or start + buffer.nbytes <= offsets[other]
                require(is_apart, buffer.name, f'overlaps "{other.name}"')
            alive.append(buffer)
