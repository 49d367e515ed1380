"""The built-in formats and their mappings: importing each module of these packages registers what it holds."""

from importlib import import_module
from pkgutil import walk_packages

from workers import converters
from workers.compiler import lowering
from workers.registry import registry

for package in (converters, lowering):
    for module in walk_packages(package.__path__, f"{package.__name__}."):
        import_module(module.name)

__all__ = ["registry"]
