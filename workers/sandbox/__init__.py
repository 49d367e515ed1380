"""Builds and pipelines run in confined children of a fork server, which holds TVM and no credentials."""
