"""The nodes that transform a plan, one family to a file."""
