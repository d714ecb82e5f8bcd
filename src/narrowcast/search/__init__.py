"""Choosing a Plan. Nothing here edits a graph."""
