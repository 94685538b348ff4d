"""`index=False`: files that are read from their starts, with no scan."""
