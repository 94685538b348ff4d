"""Nodes and their protocols, blocks, chunks, errors, fingerprints."""
