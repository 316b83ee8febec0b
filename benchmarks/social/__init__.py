"""The experiments of docs/social.md: which parts of the social learner matter, and what the weight does."""
