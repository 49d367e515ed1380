"""What is known of a tensor before it has a value."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

# None is a dynamic dimension.
Dims = tuple[int | None, ...]


@dataclass(frozen=True)
class TensorType:
    """What a file says of a tensor. A quantised one has a scale and a zero point."""

    dtype: str | None = None
    shape: Dims | None = None
    scale: float | None = None
    zero_point: int | None = None
    # What the file calls each dimension, or "".
    symbols: tuple[str, ...] = field(default=(), compare=False)

    @property
    def named_shape(self) -> tuple[int | str | None, ...]:
        """With the name of each dynamic dimension that has one."""
        symbols = dict(enumerate(self.symbols))
        return tuple(symbols.get(axis) or None if size is None else size for axis, size in enumerate(self.shape or ()))

    def with_shape(self, shape: Sequence[int | str | None]) -> "TensorType":
        """A string names a dynamic dimension. One that is left open keeps the name that it had."""
        own = dict(enumerate(self.symbols)) if len(shape) == len(self.shape or ()) else {}
        symbols = tuple(size if isinstance(size, str) else own.get(axis, "") for axis, size in enumerate(shape))
        return replace(self, shape=tuple(None if isinstance(size, str) else size for size in shape), symbols=symbols)

    def completed_by(self, other: "TensorType") -> "TensorType":
        """With what the other says where this one is silent."""
        shape = other.shape if self.shape is None else self.shape
        if shape is not None and other.shape is not None and len(other.shape) == len(shape):
            shape = tuple(theirs if ours is None else ours for ours, theirs in zip(shape, other.shape, strict=True))
        return replace(other, dtype=self.dtype or other.dtype, shape=shape, symbols=other.symbols or self.symbols)
