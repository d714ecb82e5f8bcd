"""Whether two models agree, and where they part."""
