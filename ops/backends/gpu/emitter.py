"""Print an expression's value at one point."""

from collections.abc import Mapping

from ops.backends.gpu.code import STATUS, Code, literal
from ops.backends.gpu.primitives import Scalar, apply, cast
from ops.ir.expressions import Access, Expr
from ops.ir.indices import Atom, Axis, Clamped, Index, Quotient
from ops.ir.size_scope import OUT_OF_RANGE

# The C expression of each axis. One that has no place is at 0.
Places = Mapping[Axis, str]
# As on the CPU: `pow` costs some forty instructions, and differs from `sqrt` at -0 and -inf.
LITERAL_POWERS = {1: "{0}", 2: "{0} * {0}", -1: "1 / {0}", 0.5: "isinf({0}) ? fabs({0}) : sqrt({0} + 0)"}
# Stored as their bits.
HALVES = ("float16", "bfloat16")


class Emitter:
    """It remembers its variables, so it serves only the block that it is made in. `known` has some texts."""

    def __init__(self, code: Code, places: Places, known: Mapping[Expr, str] | None = None) -> None:
        self.code, self.places = code, places
        self._values = {node: Scalar(code, text, node.dtype) for node, text in (known or {}).items()}
        self._atoms: dict[Atom, str] = {}

    def value(self, node: Expr) -> Scalar:
        if node not in self._values:
            self._values[node] = self._compute(node)
        return self._values[node]

    def store(self, output: Access, value: Scalar | str) -> None:
        self.code.written.add(output.buffer)
        stored = f"{output.buffer.dtype}_to_bits({value})" if output.buffer.dtype in HALVES else value
        self.code.line(f"{self.element(output)} = {stored};")

    def element(self, access: Access) -> str:
        name, origin = self.code.pointer(access)
        return f"{name}[{self._index(access.address, -origin)}]"

    def _compute(self, node: Expr) -> Scalar:
        if node.op == "constant":
            return Scalar(self.code, literal(node.data, node.dtype), node.dtype)
        if node.op == "index":
            return self._new(self._index(node.data), node.dtype)
        if node.op == "load":
            element, dtype = self.element(node.data), node.data.buffer.dtype
            return self._new(f"{dtype}_from_bits({element})" if dtype in HALVES else element, node.dtype)
        operands = [self.value(argument) for argument in node.args]
        if node.op == "cast":
            return cast(operands[0], node.dtype)
        if node.op == "checked_index":
            return self._new(self._held(operands[0].text, node.args[1].data, checked=True), node.dtype)
        if node.op == "power" and operands[0].is_float and node.args[1].data in LITERAL_POWERS:
            return self._new(LITERAL_POWERS[node.args[1].data].format(operands[0]), node.dtype)
        return apply(node.op, node.dtype, *operands)

    def _new(self, text: str, dtype: str) -> Scalar:
        return Scalar(self.code, self.code.let(dtype, text), dtype)

    def _index(self, index: Index, shift: int = 0) -> str:
        """In 32 bits wherever they are enough, since a GPU takes several instructions for 64."""
        wide, offset = "(int64)" * _is_wide(index, shift), index.offset + shift
        parts = [(self._atom(atom), factor) for atom, factor in index.parts]
        terms = [
            wide + (text if text.isidentifier() else f"({text})") + f" * {factor}" * (factor != 1)
            for text, factor in parts
            if text
        ]
        return " + ".join(terms + [str(offset)] * bool(offset or not terms))

    def _atom(self, atom: Atom) -> str | None:
        if isinstance(atom, Axis):
            return self.places.get(atom)
        if atom not in self._atoms:
            self._atoms[atom] = self._quotient(atom) if isinstance(atom, Quotient) else self._clamped(atom)
        return self._atoms[atom]

    def _quotient(self, atom: Quotient) -> str:
        # Lifted above 0, the cheaper unsigned division rounds down.
        lift = max(0, -(atom.dividend.low // atom.divisor))
        dtype = "int64" if _is_wide(atom.dividend, lift * atom.divisor) else "int32"
        dividend = self._index(atom.dividend, lift * atom.divisor)
        return self.code.let(dtype, f"({dtype})((u{dtype})({dividend}) / {atom.divisor}) - {lift}")

    def _clamped(self, atom: Clamped) -> str:
        wanted = atom.expr
        if wanted.op == "index" and not _is_wide(wanted.data):
            return self._held(self.code.let("int32", self._index(wanted.data)), int(atom.extent), atom.checked)
        return self._held(cast(self.value(wanted), "int64").text, int(atom.extent), atom.checked)

    def _held(self, wanted: str, extent: int, checked: bool) -> str:
        dtype = "int32" if extent < 2**31 else "int64"
        held = self.code.let(dtype, f"{wanted} < 0 ? 0 : {wanted} < {extent} ? {wanted} : {extent - 1}")
        if checked:
            with self.code.block(f"if ({held} != {wanted})"):
                self.store(Access(STATUS, Index.of(0)), str(OUT_OF_RANGE))
        return held


def _is_wide(index: Index, shift: int = 0) -> bool:
    spans = ((Index.of(atom), abs(factor)) for atom, factor in index.parts)
    return abs(index.offset + shift) + sum(max(-each.low, each.high) * factor for each, factor in spans) >= 2**31
