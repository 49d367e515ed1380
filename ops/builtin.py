"""The built-in plugin: importing each module of these packages registers what it holds."""

from importlib import import_module
from pkgutil import walk_packages

from ops import library
from ops.backends import cpu, gpu
from ops.registry import registry

for package in (library, cpu, gpu):
    for module in walk_packages(package.__path__, f"{package.__name__}."):
        import_module(module.name)

__all__ = ["registry"]
