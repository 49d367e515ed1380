"""The `dims` of a request: their canonical form, and the dimensions that a build makes of them."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from opforge.errors import InputError, invalid, nearest
from opforge.specs import BuildOptions, DimRange
from ops.ir.sizes import Dimension

Ranges = Mapping[str, DimRange | int]


def canonical_dims(options: BuildOptions) -> dict[str, DimRange | int] | None:
    """A range of one size is that size."""

    def canonical(given: DimRange | int) -> DimRange | int:
        whole = given if isinstance(given, int) else given.normalized()
        return whole.max if isinstance(whole, DimRange) and whole.min == whole.max else whole

    return {name: canonical(given) for name, given in sorted((options.dims or {}).items())} or None


def with_fixed_sizes(shape: Sequence[Any], dims: Ranges | None) -> list[Any]:
    return [fixed if isinstance(fixed := (dims or {}).get(size), int) else size for size in shape]


def names_in(shapes: Iterable[Sequence[Any] | None]) -> list[str]:
    return list(dict.fromkeys(size for shape in shapes for size in shape or () if isinstance(size, str)))


def require_used(dims: Ranges | None, names: Sequence[str], field: str) -> None:
    for name in (name for name in dims or () if name not in names):
        known = ", ".join(map(json.dumps, nearest(name, names) or names[:8]))
        advice = f"use {known}" if known else 'put the name in an input\'s "shape", in place of a size'
        raise invalid("unknown_dimension", field, f"no input has the dimension {json.dumps(name[:100])}; {advice}")


def without_max(names: Sequence[str], dims: Ranges | None) -> InputError:
    given = {name: each if isinstance(each, int) else each.model_dump() for name, each in (dims or {}).items()}
    example = given | {name: {"max": 512} for name in names}
    problem = f"there is no max for {', '.join(map(json.dumps, names))}; send, for example, " + '"dims": '
    return invalid("open_shape", "dims", problem + json.dumps(example), dims=example)


def dimensions_of(names: Sequence[str], dims: Ranges | None) -> list[Dimension]:
    """Those of these names that have a range, in that order."""
    ranges = [(name, each.normalized()) for name in names if isinstance(each := (dims or {}).get(name), DimRange)]
    return [Dimension(name, position, **each.model_dump()) for position, (name, each) in enumerate(ranges)]
