"""Commands beside the quantizer. The core imports none of them."""
