"""A Runner in another process."""
