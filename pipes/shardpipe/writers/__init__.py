"""Writing a pipe's outputs to files."""
