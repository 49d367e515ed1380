"""The registry that the built-in formats add to. `workers.builtin` gives it complete."""

from opforge.plugin import Registry

registry = Registry()
