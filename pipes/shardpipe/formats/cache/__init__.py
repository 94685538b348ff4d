"""The folders that `cache` keeps."""
