"""Compiling for H100s with no GPU, and estimating the time of the result. See `__main__`."""
