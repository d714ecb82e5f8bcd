"""A folder that generates: its graphs, each on its own runtime, and the loop that drives them."""
