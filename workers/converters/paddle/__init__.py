"""Paddle inference models: a .pdmodel or the .json of Paddle 3, with their weights."""
