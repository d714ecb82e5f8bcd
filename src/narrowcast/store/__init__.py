"""The result folder and its format version."""
