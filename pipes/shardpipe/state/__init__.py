"""Epochs, the saved state, and resuming on other ranks."""
