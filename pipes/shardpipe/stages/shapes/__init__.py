"""Stages that work on the axes of samples."""
