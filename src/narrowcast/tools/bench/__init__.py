"""Timing models, and comparing two runs."""
