"""Number formats: rounding and scales. NumPy only."""
