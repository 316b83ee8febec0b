"""Measures and figures for the small learners."""
