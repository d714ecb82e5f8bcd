"""The types of layer that can be quantized, in a file each."""
