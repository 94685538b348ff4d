"""Weighted blends of pipes, and what they have drawn of each."""
