"""A function is traced with static shapes. For dynamic ones it is traced at several sizes, to see what follows."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import combinations, product

from opforge.errors import InputError
from opforge.graph import Tensor
from opforge.specs import Limits
from ops.dsl.traced import Comparison, TracedFunction
from workers.graph.builder import Value
from workers.graph.custom.uses import Use
from workers.graph.types import TensorType

# An input's position, and one of its axes.
Place = tuple[int, int]
PRIMES = (5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43)
# No probe's tensors are ever made.
UNLIMITED = Limits(max_tensor_bytes=2**62)
LEAST_PROBES = 3
# The second is for a function whose work grows with the square of a size, and passes its limit at the first.
HUGE_FACTORS = (96 * 2**11, 96 * 2**7)
EMPTINESS_TESTS = {("==", 0), ("!=", 0), (">", 0), ("<=", 0), ("<", 1), (">=", 1)}


@dataclass(frozen=True)
class Probes:
    """Each group holds the dynamic dimensions that must be equal. `traces` are by the groups' sizes."""

    groups: list[list[Place]]
    traces: dict[tuple[int, ...], TracedFunction]

    @property
    def outputs(self) -> list[TensorType]:
        described = []
        for tensors in zip(*(traced.outputs for traced in self.traces.values()), strict=True):
            sizes = zip(*(tensor.shape for tensor in tensors), strict=True)
            described.append(TensorType(tensors[0].dtype, tuple(n[0] if len(set(n)) == 1 else None for n in sizes)))
        return described


def tensors_at(operands: Sequence[Value], groups: Sequence[Sequence[Place]], sizes: Sequence[int]) -> list[Tensor]:
    chosen = {place: size for group, size in zip(groups, sizes, strict=True) for place in group}
    return [
        Tensor("", tuple(chosen.get((at, axis), size or 0) for axis, size in enumerate(x.dims)), x.dtype or "", x.value)
        for at, x in enumerate(operands)
    ]


def dynamic_places(operands: Sequence[Value]) -> list[Place]:
    return [(at, axis) for at, x in enumerate(operands) for axis, size in enumerate(x.dims) if size is None]


def outputs_of(use: Use, operands: Sequence[Value]) -> list[TensorType]:
    return _traces(use, operands).outputs


def probe(use: Use, operands: Sequence[Value]) -> Probes:
    """Traces that stand for every size. A branch on one may be taken at sizes that no trace has, so it is refused."""
    probes = _traces(use, operands)
    for seen in zip(*(traced.comparisons for traced in probes.traces.values()), strict=False):
        if _depends_on_sizes(seen, list(probes.traces)):
            line = getattr(seen[0].node, "lineno", use.function.node.lineno)
            raise _open(f"its function branches on a dynamic size at line {line}, so an export cannot leave that open")
    return probes


def _depends_on_sizes(seen: Sequence[Comparison], traced: Sequence[Sequence[int]]) -> bool:
    """`seen` is one comparison, as each trace made it. A test for an empty tensor does not count."""
    if len({repr((each.left, each.right)) for each in seen}) == 1 or all(each.left == each.right for each in seen):
        return False
    has_size = any(
        all(each.left > 0 and each.left % size == 0 for each, size in zip(seen, group, strict=True))
        for group in zip(*traced, strict=True)
    )
    return not (has_size and all((each.symbol, each.right) in EMPTINESS_TESTS for each in seen))


def _traces(use: Use, operands: Sequence[Value]) -> Probes:
    places = dynamic_places(operands)
    if not places:
        return Probes([], {(): use.trace(tensors_at(operands, [], []))})
    if len(places) > len(PRIMES):
        raise _open(f"its inputs have {len(places)} dynamic dimensions")
    groups, traces = _groups(use, operands, places), {}
    for sizes in _sizes(len(groups)):
        # It may need an even size, say.
        with suppress(InputError):
            traces[sizes] = use.trace(tensors_at(operands, groups, sizes), UNLIMITED)
    if len(traces) < LEAST_PROBES:
        raise _open(f"its function needs certain sizes ({use.refusal})")
    if len({tuple((each.dtype, len(each.shape)) for each in traced.outputs) for traced in traces.values()}) > 1:
        raise _open("the ranks or the number of its outputs depend on dynamic sizes")
    use.refusal = None
    return Probes(groups, traces)


def _open(problem: str) -> InputError:
    return InputError("open_shape", f'{problem}; give the model\'s shapes in "inputs"')


def _sizes(count: int) -> list[tuple[int, ...]]:
    """Round, odd and huge, with each group now the larger and now the smaller."""
    rising, falling, huge = PRIMES[:count], PRIMES[::-1][:count], 2 ** max(14 // count - 3, 0)
    rows = [(rising, 24, 0), (falling, 24, 0), (rising, 6, 1), (falling, 4, 3), (rising, 4, 2), (falling, 48, 0)]
    sizes = [tuple(factor * n + rest for n in primes) for primes, factor, rest in (*rows, (rising, 96 * huge, 0))]
    # A slice such as x[:512] shows its limit only to a size above it, which many groups cannot all have at once.
    for place, factor in product(range(count), HUGE_FACTORS):
        sizes.append(tuple(n * (factor if at == place else 24) for at, n in enumerate(rising)))
    return sizes


def _groups(use: Use, operands: Sequence[Value], places: list[Place]) -> list[list[Place]]:
    """A model does not say which dynamic sizes are equal, so each counts as free unless the function refuses that."""

    def traces(groups: list[list[Place]]) -> bool:
        try:
            for sizes in _sizes(len(groups))[:2]:
                for order in {sizes, sizes[::-1]}:
                    use.trace(tensors_at(operands, groups, order), UNLIMITED)
        except InputError:
            return False
        return True

    if traces(apart := [[place] for place in places]):
        return apart
    groups, settled = [places], 0
    while settled < len(groups) and traces(groups):
        group, others = groups[settled], (groups[:settled], groups[settled + 1 :])
        parts = (list(part) for size in range(1, min(len(group) // 2, 3) + 1) for part in combinations(group, size))
        splits = ([*others[0], part, [each for each in group if each not in part], *others[1]] for part in parts)
        finer = next(filter(traces, splits), None)
        groups, settled = finer or groups, settled + (finer is None)
    return groups
