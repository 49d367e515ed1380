"""The built-in plugin."""

from ops import library
from ops.backends import cpu, gpu
from ops.registry import import_all, registry

import_all(library, cpu, gpu)

__all__ = ["registry"]
