"""The vocabulary of all the rest: nodes and their protocols, blocks, chunks, errors, fingerprints."""
