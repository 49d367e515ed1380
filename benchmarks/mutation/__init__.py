"""Measure verification by the planted faults that it catches."""
