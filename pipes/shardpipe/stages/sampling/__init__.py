"""Drawing rows by weight."""
