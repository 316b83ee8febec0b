"""The world `dataset`: a file of prompts, and reward functions."""
