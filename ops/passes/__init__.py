"""Passes that are the same for every device. `workers.compiler.passes` has their order."""
