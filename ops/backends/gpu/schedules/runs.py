"""Runs of neighbouring points, which one instruction loads or stores where the address allows it."""

from ops.backends.gpu.code import Code
from ops.backends.gpu.emitter import Emitter, Places
from ops.ir.expressions import Access, Expr, varies_with
from ops.ir.indices import Axis, Clamped, Quotient

VECTOR = 4


def outer_loads(root: Expr) -> list[Expr]:
    """Not those that only give another's address."""
    seen, pending = dict[Expr, None](), [root]
    while pending:
        if (node := pending.pop()) not in seen:
            seen[node] = None
            pending += node.args
    return [node for node in seen if node.op == "load"]


class Run:
    """`length` points along an axis, from `places`. The first one's place is a multiple of the length."""

    def __init__(self, code: Code, places: Places, axis: Axis, length: int) -> None:
        self.code, self.places, self.axis, self.length = code, places, axis, length

    def at(self, within: str) -> Places:
        return {**self.places, self.axis: f"{self.places[self.axis]} + {within}"}

    def load(self, node: Expr, array: str, first: str = "0") -> None:
        if self._is_vector(node.data):
            self.code.line(f"LOAD4({array}, {first}, {Emitter(self.code, self.places).element(node.data)});")
            return
        with self.code.loop(self.length, unroll=True) as within:
            self.code.line(f"{array}[{first} + {within}] = {Emitter(self.code, self.at(within)).value(node)};")

    def store(self, output: Access, array: str) -> None:
        if self._is_vector(output):
            self.code.written.add(output.buffer)
            self.code.line(f"STORE4({Emitter(self.code, self.places).element(output)}, {array});")
            return
        with self.code.loop(self.length, unroll=True) as within:
            Emitter(self.code, self.at(within)).store(output, f"{array}[{within}]")

    def _is_vector(self, access: Access) -> bool:
        """Whether the run is four float32s that start at a multiple of 16 bytes."""
        address = access.address
        others = (address.offset, *(factor for atom, factor in address.parts if atom is not self.axis))
        is_bent = any(
            (isinstance(atom, Quotient) and atom.dividend.stride(self.axis))
            or (isinstance(atom, Clamped) and varies_with(atom.expr, self.axis))
            for atom in address.atoms()
        )
        is_straight = address.stride(self.axis) == 1 and not is_bent
        is_aligned = all(number % VECTOR == 0 for number in others)
        return (self.length, access.buffer.dtype) == (VECTOR, "float32") and is_straight and is_aligned
