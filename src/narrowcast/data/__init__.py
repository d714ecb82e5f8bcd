"""Users' samples, turned into feeds."""
