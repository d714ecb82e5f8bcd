"""Holds `constant` and `pytorch`, where Neural Compressor kept them."""
