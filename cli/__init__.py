"""The `nnhal` command: argument parsing and printing."""
