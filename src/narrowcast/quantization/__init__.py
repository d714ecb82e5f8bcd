"""Deciding how a model is quantized. Nothing here edits a graph."""
