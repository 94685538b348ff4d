"""Times shardpipe beside its peers, on data that it makes itself."""
