"""The errors that the command line turns into one message, with no traceback."""


class InputError(ValueError):
    """Something the user gave is wrong. The message names the cause and the cure."""


class Stopped(RuntimeError):
    """A job had to stop although its input was good, as at a cap on spending. Its work so far is kept."""
