"""What must hold of a graph, a module and a program after any pass. The tests check it after each."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from opforge.graph import TASK, Graph, Program, Tensor
from ops.ir.control import Control
from ops.ir.dimensions import Dim, Symbol, is_static, least, less, most, never_exceeds
from ops.ir.expressions import Access, Expr, loads, subexpressions
from ops.ir.indices import Axis, Clamped, Index, Quotient
from ops.ir.module import Module
from ops.ir.nests import Nest
from ops.ir.size_evaluation import Evaluator
from ops.ir.sizes import reads_of, task_number
from ops.ir.stages import Stage
from ops.ir.storage import ALIGNMENT, Arena

SAME_DTYPES = {"add", "subtract", "multiply", "divide", "maximum", "minimum", "multiply_add"}

TRIALS: tuple[Callable[[Symbol], int], ...] = (
    lambda symbol: symbol.low,
    lambda symbol: symbol.high,
    lambda symbol: symbol.typical,
    lambda symbol: min(max(symbol.low, 0) + 3, symbol.high),
)


class InvalidIR(Exception):
    """A pass has a fault."""


def require(holds: object, name: str, problem: str) -> None:
    if not holds:
        raise InvalidIR(f'"{name}" {problem}')


def verify_graph(graph: Graph) -> None:
    known = set(graph.inputs)
    for call in graph.calls:
        for tensor in reads_of(call):
            require(tensor in known or tensor.value is not None, call.name, f'reads "{tensor.name}" before it is made')
        for tensor in call.outputs:
            require(tensor not in known and tensor.value is None, tensor.name, "is made twice")
            known.add(tensor)
    for control in (call for call in graph.calls if isinstance(call, Control)):
        for body in control.bodies:
            takes, given = ([x and (len(x.shape), x.dtype) for x in side] for side in (body.inputs, control.inputs))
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
    read = (each for call in graph.calls for each in reads_of(call) if each.value is None and each not in made)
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
        is_inside = all(least(start) >= 0 and never_exceeds(start + size, extent) for start, size, extent in ends)
        require(is_inside, piece.name, "lies outside its base")
        require(piece.dtype == alias.base.dtype, piece.name, "lies in a base of another dtype")
        require(alias.base not in module.aliases, piece.name, "lies in a base that has no buffer of its own")
    for group in module.tile_groups:
        for stage in group.stages[:-1]:
            is_private = module.readers[stage] <= set(group.stages) and stage not in module.outputs
            require(is_private, stage.name, "is computed in tiles, and read outside them")


def verify_loops(module: Module) -> None:
    """No access may leave its buffer."""
    regions = enumerate(module.regions)
    for at, function in ((at, function) for at, region in regions for task in region for function in task):
        name, repeats = function.stages[0].name, module.repeats.get(at)
        is_run = 1 if repeats is None else less(task_number(repeats), repeats)
        for nest in function.nests:
            values = list(filter(None, (nest.value, nest.source)))
            _verify_expressions(name, values, {"axis", "read", "size"})
            require(bool(nest.combine) == bool(nest.source), name, "has half of a reduction")
            require(nest.output.buffer.value is None, name, "writes to a constant")
            for access in (nest.output, *loads(*values)):
                address, buffer = access.address, access.buffer
                problem = f'reaches from {address.low} to {address.high} in "{buffer.name}", of {buffer.size} elements'
                require(_stays_inside(access, nest, is_run), name, problem)


def _stays_inside(access: Access, nest: Nest, is_run: Dim) -> bool:
    """Symbolic sizes are tried at a few values, where the loops make a pass and the buffer is not empty."""
    address, size = access.address, access.buffer.size
    counts = [nest.points, nest.depth, *(atom.extent for atom in address.atoms() if isinstance(atom, Axis))]
    counts += [size] * (not is_static(size))
    trials = (at for at in map(Evaluator, TRIALS) if min(map(at, counts)) > 0 and at(is_run))
    return all(low >= 0 and high < at(size) for at in trials for low, high in [_ends(address, at)])


def _ends(index: Index, at: Evaluator) -> tuple[int, int]:
    low = high = at(index.offset)
    for atom, factor in index.parts:
        if isinstance(atom, Quotient):
            ends = [end // max(at(atom.divisor), 1) for end in _ends(atom.dividend, at)]
        elif isinstance(atom, Clamped) and atom.expr.op == "index":
            ends = [min(max(end, 0), at(atom.extent) - 1) for end in _ends(atom.expr.data, at)]
        else:
            ends = [0, at(atom.extent) - 1]
        low, high = low + min(end * at(factor) for end in ends), high + max(end * at(factor) for end in ends)
    return max(low, at(index.low)), min(high, at(index.high))


def verify_program(program: Program, arena: Arena | None) -> None:
    """Buffers that are alive together share no bytes."""
    if arena is None:
        return
    outside = {TASK, *program.inputs, *program.outputs, *(driver.state for driver in program.drivers)}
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
                is_apart = offsets[other] + most(other.nbytes) <= start or start + most(buffer.nbytes) <= offsets[other]
                require(is_apart, buffer.name, f'overlaps "{other.name}"')
            alive.append(buffer)
