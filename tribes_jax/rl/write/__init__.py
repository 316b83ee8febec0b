"""Reinforcement learning for the agent that writes: groups of episodes, filters and objectives."""
