"""The operations that no registered op stands for, as stages."""

from collections.abc import Mapping, Sequence

from opforge.graph import Tensor
from opforge.plugin import DTYPES, Definition
from ops.dsl.traced import Compute, points, position, shape_over
from ops.ir.dimensions import typical
from ops.ir.expressions import Expr, expr, literal, of_size, subexpressions
from ops.ir.indices import Axis
from ops.ir.stages import Stage
from ops.library import tensors
from ops.library.calls import StageDefinition

ZERO = literal(0, "int64")


class _Writer:
    """Writes one element as a stage has it: with numbered axes, and with float16 carried in float32."""

    def __init__(self, operands: Mapping[Tensor, Stage], axes: Sequence[Axis]) -> None:
        self.operands, self.axes, self.known = operands, axes, dict[Expr, Expr]()

    def value(self, node: Expr) -> Expr:
        if node not in self.known:
            found = self.unrounded(node)
            # NumPy rounds each result.
            is_exact = node.dtype != "float16" or node.op in ("read", "constant", "where", "cast")
            self.known[node] = found if is_exact else expr("to_float16", found.dtype, found)
        return self.known[node]

    def unrounded(self, node: Expr) -> Expr:
        args, dtype = [self.value(arg) for arg in node.args], node.dtype.arithmetic
        is_index = bool(args) and args[0].dtype == "int64" and not node.reads_data
        match node.op:
            case "axis":
                return expr("axis", dtype, data=self.axes.index(node.data))
            case "read":
                return expr("read", dtype, *args, data=self.operands[node.data])
            case "cast" if node.dtype == "float16":
                return expr("to_float16", dtype, *args)
            case "cast" if args[0].dtype == dtype:
                return args[0]
            case "clamp":
                return _extreme("minimum", _extreme("maximum", args[0], ZERO), of_size(node.data - 1))
            case "checked":
                return expr("checked_index", dtype, args[0], of_size(node.data))
            case "maximum" | "minimum" if is_index:
                return _extreme(node.op, *args)
            case "negative" if dtype == "int64":
                return expr("subtract", dtype, ZERO, args[0])
            case "abs" if is_index:
                return _extreme("maximum", args[0], expr("subtract", dtype, ZERO, args[0]))
            case "equal" if is_index:
                return expr("logical_and", dtype, expr("less_equal", dtype, *args), expr("greater_equal", dtype, *args))
            case "not_equal" if is_index:
                return expr("logical_or", dtype, expr("less", dtype, *args), expr("greater", dtype, *args))
        return expr(node.op, dtype, *args, data=node.data)


def _extreme(op: str, a: Expr, b: Expr) -> Expr:
    """As a choice, a device can cut a loop where it changes, and then read adjacent elements on each side."""
    return expr("where", a.dtype, expr("less", "bool", a, b), *((a, b) if op == "minimum" else (b, a)))


def _stage(*operands: Stage, operation: Compute) -> Stage:
    writer = _Writer(dict(zip(operation.inputs, operands, strict=True)), operation.axes + operation.reduced)
    # Storing rounds an element, and a contraction's products are never rounded.
    body = (writer.value if operation.combine and not is_contraction(operation) else writer.unrounded)(operation.body)
    stage = Stage(operation.output.shape, operation.output.dtype, body, stored=operation.stored)
    if operation.combine:
        stage.reduce(operation.combine, shape_over(operation.reduced))
    return stage


COMPUTE = StageDefinition("compute", _stage, dtypes=DTYPES)
CONTRACTION = StageDefinition("compute.contraction", _stage, dtypes=DTYPES)
PAIRS = StageDefinition("compute.pairs", _stage, dtypes=DTYPES)
RESHAPE = Definition("reshape", lambda x, *, shape: tensors.reshape(x, shape), dtypes=DTYPES)


def is_contraction(operation: Compute) -> bool:
    """A sum of products, each factor of which is used for several results."""
    if operation.combine != "add" or operation.body.op != "multiply":
        return False
    left, right = (factor.axes for factor in operation.body.args)
    return bool((left ^ right) & set(operation.axes)) and bool(left & right & set(operation.reduced))


def _is_over_pairs_of_rows(operation: Compute) -> bool:
    """A sum along rows that several results share, such as the distances between two sets of points."""
    if operation.combine != "add" or len(operation.reduced) != 1:
        return False
    reads = [node for node in subexpressions(operation.body) if node.op == "read" and operation.reduced[0] in node.axes]
    is_shared = all(typical(points(node.axes)) < typical(points(operation.body.axes)) for node in reads)
    return bool(reads) and is_shared and all(node.args[-1] is position(operation.reduced[0]) for node in reads)


def definition_of(operation: Compute) -> Definition:
    return CONTRACTION if is_contraction(operation) else PAIRS if _is_over_pairs_of_rows(operation) else COMPUTE


def as_matmul(operation: Compute) -> tuple[list[Tensor], dict[str, bool]] | None:
    """The operands and attrs of `batch_matmul`, if a contraction is just that."""
    is_broadcast = any(n.extent != 1 and n not in operation.body.axes for n in operation.axes)
    if len(operation.axes) < 2 or len(operation.reduced) != 1 or is_broadcast:
        return None
    *batch, row, column = map(position, operation.axes)
    depth = position(operation.reduced[0])

    def is_adjoint(factor: Expr, matrix: tuple[Expr, ...]) -> bool | None:
        if factor.op != "read" or not 2 <= len(factor.args) <= len(operation.axes):
            return None
        extents = [index.data.extent if index.op == "axis" else 1 for index in factor.args]
        outer = zip(factor.args[:-2], batch[len(batch) + 2 - len(factor.args) :], strict=True)
        if tuple(extents) != factor.data.shape or any(own.axes and own is not wanted for own, wanted in outer):
            return None
        return {matrix[::-1]: True, matrix: False}.get(factor.args[-2:])

    for x, y in (operation.body.args, operation.body.args[::-1]):
        adj_x, adj_y = is_adjoint(x, (row, depth)), is_adjoint(y, (depth, column))
        if adj_x is not None and adj_y is not None and max(len(x.args), len(y.args)) == len(operation.axes):
            return [x.data, y.data], {"adj_x": adj_x, "adj_y": adj_y}
    return None
