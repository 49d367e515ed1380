"""The primitives on scalars and vectors, to IEEE and NumPy rules."""
