"""The client exports in the tests' own process, and the service runs in another."""
