"""Finding and mapping files."""
