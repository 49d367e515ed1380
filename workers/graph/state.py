"""State: an output of one run that is an input of the next."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class StatePair:
    input: str
    output: str
    # Without one, it starts as zeros, or empty along an axis that grows.
    initial: np.ndarray | None = None
    # Whether the request made it of two ports. The others are the model's own variables.
    is_requested: bool = False
