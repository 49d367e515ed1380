"""Runs in the environment that has torch, and writes the cases that the tests convert without it."""
