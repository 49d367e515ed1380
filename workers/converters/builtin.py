"""The built-in formats and their mappings: importing each module of this package registers what it holds."""

from importlib import import_module
from pkgutil import walk_packages

from workers import converters
from workers.converters.registry import registry

for module in walk_packages(converters.__path__, f"{converters.__name__}."):
    import_module(module.name)

__all__ = ["registry"]
