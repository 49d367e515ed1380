"""Run what was built, and compare it with an independent implementation."""
