"""oneDNN's graph cases: parse, rewrite, translate and check."""
