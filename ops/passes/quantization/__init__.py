"""The passes that run a quantised model in integers, on a CPU."""
