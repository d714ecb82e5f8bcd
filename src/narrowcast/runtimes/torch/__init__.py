"""PyTorch, with Inductor's kernels."""
