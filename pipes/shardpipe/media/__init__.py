"""Decoders, by a file's extension."""
