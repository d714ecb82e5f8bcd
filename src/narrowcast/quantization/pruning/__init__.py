"""Structured pruning: which attention heads and FFN channels go, and how the weights that stay make up for them."""
