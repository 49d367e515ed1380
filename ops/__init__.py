"""From an op to a device's code: the IR, the library of ops, the custom-op language, the passes and the backends."""
