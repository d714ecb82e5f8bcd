"""What a model's outputs mean, and so how their loss is measured."""
