"""PyTorch modules."""

INSTALL = "install narrowcast with its torch extra, as in pip install '.[torch]'"
