"""The built-in steps."""

from ops.registry import import_all
from workers.pipelines import steps
from workers.pipelines.registry import registry

import_all(steps)

__all__ = ["registry"]
