"""Counting and finding a plan's rows."""
