"""The operations that no registered op stands for, as TE computes."""

from collections.abc import Mapping, Sequence
from typing import Any

from tvm import te, tirx

from opforge.graph import Tensor
from opforge.plugin import DTYPES, Definition
from ops.dsl.traced import COMPARISONS, Axis, Compute, Expr, points, position, subexpressions
from ops.library import tensors
from ops.library.computes import compute, number, primitive, reduce_axes

# The devices know these by their nodes, and read them as index arithmetic.
NODES = {"add": tirx.Add, "subtract": tirx.Sub, "multiply": tirx.Mul, "logical_and": tirx.And, "logical_or": tirx.Or}


class _Writer:
    """Writes one element."""

    def __init__(self, operands: Mapping[Tensor, te.Tensor], axes: Mapping[Axis, Any]) -> None:
        self.operands, self.axes, self.known = operands, axes, dict[Expr, Any]()

    def value(self, node: Expr) -> Any:
        if node not in self.known:
            found = self.unrounded(node)
            # Within a stage, float16 is carried in float32. NumPy rounds each result.
            is_exact = node.dtype != "float16" or node.op in ("read", "constant", "where", "cast")
            self.known[node] = found if is_exact else tirx.Cast("float16", found)
        return self.known[node]

    def unrounded(self, node: Expr) -> Any:
        args = [self.value(arg) for arg in node.args]
        match node.op:
            case "constant":
                return number(node.data, node.dtype)
            case "axis":
                return self.axes[node.data]
            case "read":
                return self.operands[node.data](*args)
            case "cast":
                return tirx.Cast(node.dtype, args[0])
            case "where":
                return tirx.Select(*args)
            case "clamp":
                return _extreme(
                    "minimum", _extreme("maximum", args[0], number(0, "int64")), number(node.data - 1, "int64")
                )
            case "checked":
                return primitive("checked_index", args[0], node.data)
            case "maximum" | "minimum" if node.dtype == "int64" and not node.reads_data:
                return _extreme(node.op, *args)
            case "negative" if node.dtype == "int64":
                return tirx.Sub(number(0, "int64"), args[0])
            case "abs" if node.dtype == "int64" and not node.reads_data:
                return _extreme("maximum", args[0], tirx.Sub(number(0, "int64"), args[0]))
            case "equal" | "not_equal" if node.args[0].dtype == "int64" and not node.reads_data:
                same = tirx.And(tirx.LE(*args), tirx.GE(*args))
                return same if node.op == "equal" else tirx.Or(tirx.LT(*args), tirx.GT(*args))
        if node.op in NODES:
            return NODES[node.op](*args)
        return primitive(node.op, *args, dtype="bool" if node.op in COMPARISONS | {"isnan"} else None)


def _extreme(op: str, a: Any, b: Any) -> Any:
    """As a choice, a device can cut a loop where it changes, and then read adjacent elements on each side."""
    return tirx.Select(tirx.LT(a, b), *((a, b) if op == "minimum" else (b, a)))


def _compute(*operands: te.Tensor, operation: Compute) -> te.Tensor:
    inner = reduce_axes([axis.extent for axis in operation.reduced])

    def element(index: Sequence[Any]) -> Any:
        axes = dict(zip(operation.axes + operation.reduced, [*index, *(each.var for each in inner)], strict=True))
        writer = _Writer(dict(zip(operation.inputs, operands, strict=True)), axes)
        # Storing rounds an element, and a contraction's products are never rounded.
        body = (writer.value if operation.combine and not is_contraction(operation) else writer.unrounded)(
            operation.body
        )
        return tensors.REDUCERS[operation.combine](body, axis=inner) if operation.combine else body

    return compute(operation.output.shape, element, stored=operation.stored)


def _reshape(x: te.Tensor, *, shape: Sequence[int]) -> te.Tensor:
    return tensors.reshape(x, shape)


COMPUTE = Definition("compute", _compute, dtypes=DTYPES)
CONTRACTION = Definition("compute.contraction", _compute, dtypes=DTYPES)
PAIRS = Definition("compute.pairs", _compute, dtypes=DTYPES)
RESHAPE = Definition("reshape", _reshape, dtypes=DTYPES)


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
    is_shared = all(points(node.axes) < points(operation.body.axes) for node in reads)
    return bool(reads) and is_shared and all(node.args[-1] is position(operation.reduced[0]) for node in reads)


def definition_of(operation: Compute) -> Definition:
    return CONTRACTION if is_contraction(operation) else PAIRS if _is_over_pairs_of_rows(operation) else COMPUTE


def as_matmul(operation: Compute) -> tuple[list[Tensor], dict[str, bool]] | None:
    """The operands and attrs of `batch_matmul`, if a contraction is just that."""
    if (
        len(operation.axes) < 2
        or len(operation.reduced) != 1
        or any(n.extent > 1 and n not in operation.body.axes for n in operation.axes)
    ):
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
