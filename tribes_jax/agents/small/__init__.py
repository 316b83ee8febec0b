"""Learners that are no language models: a table, a linear map, a small network and DQN."""
