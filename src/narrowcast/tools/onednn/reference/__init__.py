"""What a case computes, in NumPy, and how far rounding may move each value. It shares nothing with the translation."""
