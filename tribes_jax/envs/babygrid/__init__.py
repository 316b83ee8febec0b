"""BabyGrid: walk to the goal of a small grid, which is drawn afresh for every episode."""
