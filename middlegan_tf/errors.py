"""Errors that the command line reports as one message, without a traceback."""


class InputError(ValueError):
    """Data, settings or a directory that middlegan cannot use. The message names the cause."""


class DivergedError(RuntimeError):
    """A training loss became NaN or infinite."""
