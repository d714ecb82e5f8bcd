"""Models that take several calls for a sample: decoders, and streams with a state."""
