"""What is known of a tensor before it has a value."""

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

    def completed_by(self, other: "TensorType") -> "TensorType":
        """With what the other says where this one is silent."""
        shape = other.shape if self.shape is None else self.shape
        if shape is not None and other.shape is not None and len(other.shape) == len(shape):
            shape = tuple(theirs if ours is None else ours for ours, theirs in zip(shape, other.shape, strict=True))
        return replace(other, dtype=self.dtype or other.dtype, shape=shape, symbols=other.symbols or self.symbols)
