"""The HTTP API, the store, and the commands that start them."""
