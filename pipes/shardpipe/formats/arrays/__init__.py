"""Rows of a fixed size: .npy files and tokens."""
