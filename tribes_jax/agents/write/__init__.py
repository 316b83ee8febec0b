"""The `write` agent: the model writes text, and a world reads it."""
