"""The fused form of known architectures, written from a checkpoint's weights. It needs no PyTorch."""
