"""A model that generates: one or two graphs, with the tokenizer and the configs that drive them."""
