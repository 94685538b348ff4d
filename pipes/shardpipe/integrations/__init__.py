"""Adapters for torchdata and for trainers. Each is imported when it is first used."""
