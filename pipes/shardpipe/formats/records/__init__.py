"""Formats whose records are spans of bytes."""
