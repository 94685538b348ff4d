"""The nodes that start a plan, one format to a file."""
