"""The error for a base or an adapter that cannot be used as given."""


class ModelError(ValueError):
    """The message names the file, tensor or setting at fault, and the cure."""
