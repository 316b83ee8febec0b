"""Comparisons with what a researcher would otherwise use. These may import torch; the product does not."""
