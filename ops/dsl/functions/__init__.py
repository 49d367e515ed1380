"""The names that a source can use without defining them. Each module adds its own to `table.BUILTINS`."""
