"""Stages for images, sound and video."""
