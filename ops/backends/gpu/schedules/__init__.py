"""How work-items share the points of a nest."""
