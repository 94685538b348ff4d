"""Turning lists of rows into tensors. Every choice is made for one batch, from its rows alone."""

from shardpipe.stages.collate.stage import Collate, build_collate

__all__ = ["Collate", "build_collate"]
