"""From a model file to a graph: one folder a format."""
