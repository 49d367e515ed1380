"""The representations that passes work on, with their printer and their verifier."""
