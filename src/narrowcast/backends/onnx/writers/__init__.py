"""Writing a Plan's formats into a graph."""
