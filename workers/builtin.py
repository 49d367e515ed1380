"""The built-in formats and their mappings."""

from ops.registry import import_all
from workers import converters
from workers.compiler import lowering
from workers.registry import registry

import_all(converters, lowering)

__all__ = ["registry"]
