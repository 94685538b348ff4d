"""Formats that decode a row group at a time, into Arrow's columns."""
