"""The less common kinds of block, and making typed blocks of Python objects."""
