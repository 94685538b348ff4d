"""Exact, fast, resumable data pipelines for PyTorch."""
