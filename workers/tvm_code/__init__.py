"""Run a source of TVM code in a child process, and read back what it made."""
