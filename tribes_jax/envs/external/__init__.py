"""Other libraries' tasks and environments, and any object with text `reset` and `step`."""
