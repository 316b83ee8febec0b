"""The error that the command line turns into one message and exit status 2."""


class InputError(ValueError):
    """Something the user gave is wrong. The message names the cause and the cure."""
