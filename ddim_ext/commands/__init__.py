"""One file for each command: options in, files out. Each is also a Python function."""
