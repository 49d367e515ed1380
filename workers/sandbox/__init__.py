"""Builds run in a child, forked from a warm server that holds TVM and no credentials."""
