"""What each built-in op means. Every module here is imported, and so registered, by `ops.builtin`."""
