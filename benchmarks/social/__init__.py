"""The experiments of docs/learning.md: which parts of the social learner matter, and what the weight does."""
