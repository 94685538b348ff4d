"""The `shardpipe` command."""
