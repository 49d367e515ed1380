"""Give tensors blocks of the device's memory. Those that are never alive together share one."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from opforge.graph import Tensor


@dataclass
class Blocks:
    """Each is an allocation of its own, so a kernel's pointers never overlap, and no driver's limit on one is met."""

    sizes: list[int] = field(default_factory=list)
    numbers: dict[Tensor, int] = field(default_factory=dict)

    def reserve(self, tensor: Tensor) -> None:
        self.numbers[tensor] = len(self.sizes)
        self.sizes.append(tensor.nbytes)

    def share(self, uses: Sequence[Sequence[Tensor]]) -> None:
        """`uses` has the tensors of each copy or launch, in order. Those that have a block already keep it."""
        last_use = {
            tensor: time for time, tensors in enumerate(uses) for tensor in tensors if tensor not in self.numbers
        }
        free: list[int] = []
        for time, tensors in enumerate(uses):
            for tensor in tensors:
                if tensor not in self.numbers:
                    self._take(tensor, free)
            free += (self.numbers[tensor] for tensor in tensors if last_use.get(tensor) == time)

    def _take(self, tensor: Tensor, free: list[int]) -> None:
        """The smallest free block that is large enough, or else the largest, which grows."""
        if not free:
            self.reserve(tensor)
            return
        best = min(free, key=lambda n: (self.sizes[n] < tensor.nbytes, abs(self.sizes[n] - tensor.nbytes)))
        free.remove(best)
        self.numbers[tensor], self.sizes[best] = best, max(self.sizes[best], tensor.nbytes)
