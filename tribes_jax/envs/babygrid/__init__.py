"""BabyGrid."""
