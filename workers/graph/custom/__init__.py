"""The nodes that stand for users' functions in a model."""
