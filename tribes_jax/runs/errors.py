"""The error of a job that had good input and still could not go on."""


class RunError(RuntimeError):
    """A full disk, say. The command line prints the message, with no traceback, and exits with status 1."""
