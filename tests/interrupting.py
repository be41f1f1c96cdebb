"""Raising an exception in turn wherever Python could run a signal handler in our code."""

import inspect
import itertools
import sys
from traceback import walk_stack


class Interrupter:
    """Raises at the first point that is new: the start of a function, or the return of a call to C.

    `TimeoutError` is the hardest case, because it is also an `OSError`.
    """

    def __init__(self, seen):
        self.seen = seen
        self.error = None

    def __call__(self, frame, event, argument):
        module = frame.f_globals.get("__name__", "")
        if event not in ("call", "c_return") or not module.startswith(("arcaeon_instrument", "contextlib")):
            return
        if event == "c_return" and argument.__name__ == "__enter__":
            return  # Python 3.14 reports this step of a `with` statement, but runs no handler there.
        place = (frame.f_code, frame.f_lasti, frame.f_back.f_code, frame.f_back.f_lasti)
        if place in self.seen or cannot_reach_a_caller(frame, event):
            return
        self.seen.add(place)
        self.where = f"{module}:{frame.f_lineno} ({event})"
        self.error = TimeoutError("time is up")
        raise self.error


def cannot_reach_a_caller(frame, event):
    """Python drops an exception from a generator that is being freed, and asyncio one from a callback."""
    if event == "call" and frame.f_code.co_flags & inspect.CO_GENERATOR:
        return True
    if isinstance(sys.exception(), GeneratorExit):
        return True  # The garbage collector may free a generator of an earlier round at any moment.
    return any(each.f_code.co_name in ("_send_from_loop", "_resolve") for each, _ in walk_stack(frame))


def interrupt_everywhere(action, afterwards):
    """Run `action(n)` until it has been interrupted at every point. Return the point for each `n`."""
    seen = set()
    lost = []
    places = {}
    for number in itertools.count():
        interrupter = Interrupter(seen)
        caught = None
        try:
            sys.setprofile(interrupter)
            action(number)
        except Exception as error:
            caught = error  # Keeping the exception keeps its frames alive, as an error reporter does.
        finally:
            sys.setprofile(None)
        if caught is not interrupter.error:
            lost.append((interrupter.where, caught))
        places[number] = interrupter.error and interrupter.where
        afterwards(number)
        if interrupter.error is None:
            break
    assert not lost, "\n".join(map(str, lost))
    return places
