"""The registry that the built-in modules add to. `ops.builtin` gives it complete."""

from opforge.plugin import Registry

registry = Registry()
