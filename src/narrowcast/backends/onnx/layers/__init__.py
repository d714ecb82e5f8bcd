"""Finding and writing layers, in a file for each type."""
