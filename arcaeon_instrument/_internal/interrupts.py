"""Exceptions that a signal handler raises in the middle of our code, as a timeout or Ctrl-C does.

Python runs a handler when a function begins, when a call to C returns, and when a loop goes round. So:

- A `finally` block that must release something begins with a call to C, and not with a Python function.
- Code that catches errors calls `reraise` first, because a handler may raise any class, even an `OSError`.
- Code that uses locks through generators calls `unwind` if an exception passes.
"""

import contextlib
import signal
from itertools import pairwise
from traceback import walk_tb
from types import CodeType, FrameType, TracebackType


def is_interrupt(error: BaseException) -> bool:
    """Return whether an exception is the application's way to stop us, and not a failure of our own work."""
    if not isinstance(error, Exception):
        return True
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    return any(_is_handler(inner, outer) for outer, inner in pairwise(frames))


def reraise(error: BaseException) -> None:
    """Raise `error` again if it is an interrupt."""
    if is_interrupt(error):
        raise error


class suppress(contextlib.suppress):
    """This is `contextlib.suppress`, except that it lets an interrupt pass."""

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        return error is not None and not is_interrupt(error) and super().__exit__(kind, error, traceback)


def unwind(error: BaseException) -> None:
    """Close the generators that an interrupt has left in the middle of a `with` statement.

    An interrupt inside `contextlib` skips the generator's `finally` block. That block runs only when the
    generator is freed, and the traceback would keep it alive for as long as the caller keeps the exception.
    """
    if is_interrupt(error):
        for frame, _ in walk_tb(error.__traceback__):
            if frame.f_globals.get("__name__", "").startswith(("contextlib", "arcaeon_instrument.")):
                with contextlib.suppress(RuntimeError):  # The frame is still running.
                    frame.clear()
                    _ = frame.f_locals  # Before Python 3.13, a copy of the locals lasts until this is read.


def _is_handler(frame: FrameType, caller: FrameType) -> bool:
    """Return whether `frame` is a signal handler's.

    A handler is given the frame that it interrupts. It may have deleted that argument, or it may have
    removed itself as the handler, so either sign is enough.
    """
    if frame.f_globals.get("__name__", "").startswith("arcaeon_instrument."):
        return False
    for value in list(frame.f_locals.values()):
        if value is caller or (type(value) is tuple and any(each is caller for each in value[:3])):
            return True
    return any(frame.f_code is _code_of(signal.getsignal(number)) for number in _USUAL_SIGNALS)


def _code_of(handler: object) -> CodeType | None:
    return getattr(handler, "__code__", None)


_USUAL_SIGNALS = [
    getattr(signal, name) for name in ("SIGALRM", "SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)
]
