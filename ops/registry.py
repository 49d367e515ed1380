"""The registry that the built-in modules add to. `ops.builtin` gives it complete."""

from importlib import import_module
from pkgutil import walk_packages
from types import ModuleType

from opforge.plugin import Registry

registry = Registry()


def import_all(*packages: ModuleType) -> None:
    """Importing each module of these packages registers what it holds."""
    for package in packages:
        for module in walk_packages(package.__path__, f"{package.__name__}."):
            import_module(module.name)
