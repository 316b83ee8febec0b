"""Measures that only Tribes has."""
