"""Loops for a nest, by rules from its shapes and the target's vectors, registers and caches."""
