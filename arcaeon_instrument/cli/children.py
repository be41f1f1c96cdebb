"""Ending as a shell would, for the commands that start another program."""

_NOT_EXECUTABLE, _NOT_FOUND, _SIGNALLED = 126, 127, 128


def code_for_failed_start(error: OSError) -> int:
    return _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE


def code_for_status(status: int) -> int:
    """A negative status is the signal that killed it."""
    return status if status >= 0 else _SIGNALLED - status
