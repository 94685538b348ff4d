"""One module per workload, found by name. Each has `run(folder: Path) -> list[Result]`.

The folder is empty, and is removed afterwards.
"""
