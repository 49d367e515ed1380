"""The steps that no registered op stands for, as TE computes."""

from collections.abc import Mapping, Sequence
from typing import Any

from tvm import te, tirx

from opforge.graph import Tensor
from opforge.plugin import DTYPES, Definition
from ops.dsl.traced import COMPARISONS, Axis, Compute, Expr, points, position, walk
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


def _compute(*operands: te.Tensor, step: Compute) -> te.Tensor:
    inner = reduce_axes([axis.extent for axis in step.reduced])

    def element(index: Sequence[Any]) -> Any:
        axes = dict(zip(step.axes + step.reduced, [*index, *(each.var for each in inner)], strict=True))
        writer = _Writer(dict(zip(step.inputs, operands, strict=True)), axes)
        # Storing rounds an element, and a contraction's products are never rounded.
        body = (writer.value if step.combine and not is_contraction(step) else writer.unrounded)(step.body)
        return tensors.REDUCERS[step.combine](body, axis=inner) if step.combine else body

    return compute(step.output.shape, element, stored=step.stored)


def _reshape(x: te.Tensor, *, shape: Sequence[int]) -> te.Tensor:
    return tensors.reshape(x, shape)


COMPUTE = Definition("compute", _compute, dtypes=DTYPES)
CONTRACTION = Definition("compute.contraction", _compute, dtypes=DTYPES)
PAIRS = Definition("compute.pairs", _compute, dtypes=DTYPES)
RESHAPE = Definition("reshape", _reshape, dtypes=DTYPES)


def is_contraction(step: Compute) -> bool:
    """A sum of products, each factor of which is used for several results."""
    if step.combine != "add" or step.body.op != "multiply":
        return False
    left, right = (factor.axes for factor in step.body.args)
    return bool((left ^ right) & set(step.axes)) and bool(left & right & set(step.reduced))


def _is_over_pairs_of_rows(step: Compute) -> bool:
    """A sum along rows that several results share, such as the distances between two sets of points."""
    if step.combine != "add" or len(step.reduced) != 1:
        return False
    reads = [node for node in walk(step.body) if node.op == "read" and step.reduced[0] in node.axes]
    is_shared = all(points(node.axes) < points(step.body.axes) for node in reads)
    return bool(reads) and is_shared and all(node.args[-1] is position(step.reduced[0]) for node in reads)


def definition_of(step: Compute) -> Definition:
    return CONTRACTION if is_contraction(step) else PAIRS if _is_over_pairs_of_rows(step) else COMPUTE


def as_matmul(step: Compute) -> tuple[list[Tensor], dict[str, bool]] | None:
    """The operands and attrs of `batch_matmul`, if a contraction is just that."""
    if len(step.axes) < 2 or len(step.reduced) != 1 or any(n.extent > 1 and n not in step.body.axes for n in step.axes):
        return None
    *batch, row, column = map(position, step.axes)
    depth = position(step.reduced[0])

    def is_adjoint(factor: Expr, matrix: tuple[Expr, ...]) -> bool | None:
        if factor.op != "read" or not 2 <= len(factor.args) <= len(step.axes):
            return None
        extents = [index.data.extent if index.op == "axis" else 1 for index in factor.args]
        outer = zip(factor.args[:-2], batch[len(batch) + 2 - len(factor.args) :], strict=True)
        if tuple(extents) != factor.data.shape or any(own.axes and own is not wanted for own, wanted in outer):
            return None
        return {matrix[::-1]: True, matrix: False}.get(factor.args[-2:])

    for x, y in (step.body.args, step.body.args[::-1]):
        adj_x, adj_y = is_adjoint(x, (row, depth)), is_adjoint(y, (depth, column))
        if adj_x is not None and adj_y is not None and max(len(x.args), len(y.args)) == len(step.axes):
            return [x.data, y.data], {"adj_x": adj_x, "adj_y": adj_y}
    return None
