"""From a graph to a verified bundle."""
