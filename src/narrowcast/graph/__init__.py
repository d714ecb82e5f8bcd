"""Load, save, clean up and rewrite graphs; the pass pipeline."""
