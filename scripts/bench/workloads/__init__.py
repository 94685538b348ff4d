"""One module per workload, found by name. Each has `run(folder: Path) -> list[Result]`.

The folder is empty, and is removed afterwards. Those that `--against` times also have
`prepare(folder: Path) -> Job`, which writes the data and gives shardpipe's side alone.
"""
