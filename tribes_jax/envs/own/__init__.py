"""Worlds that users write: their rules, and the shells that make them worlds like ours."""
