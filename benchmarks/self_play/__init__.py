"""What several agents learn from each other, and what several adapters cost."""
