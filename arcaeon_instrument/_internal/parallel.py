"""Running one function over a stream of tasks on several cores, in order and in bounded memory.

The workers are forked, so that they inherit the function with all that it refers to. Only commands
ask for them, because a library must not fork inside someone else's program.
"""

import gc
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

Task = TypeVar("Task")
Result = TypeVar("Result")

_OBJECTS_BETWEEN_COLLECTIONS = 50_000  # Rows make many objects that live briefly, and no cycles.
_SPARE_HEAP_BYTES = 16 << 20

_function: Callable[[Any], Any]


def in_workers(
    function: Callable[[Task], Result | None], tasks: Iterable[Task], workers: int
) -> Iterator[tuple[Task, Result | None]]:
    """Yields each task with its result. The result is None if a worker failed, for whatever reason."""
    try:
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (function,))
    except (OSError, NotImplementedError):  # Some sandboxes have no semaphores.
        yield from ((task, None) for task in tasks)
        return
    waiting: deque[tuple[Task, Future[Result | None] | None]] = deque()
    try:
        for task in tasks:
            try:
                waiting.append((task, pool.submit(_run, task)))
            except (OSError, RuntimeError):  # A worker could not be started, or was killed.
                waiting.append((task, None))
            if len(waiting) > 2 * workers:
                yield _finished(*waiting.popleft())
        while waiting:
            yield _finished(*waiting.popleft())
    finally:
        pool.shutdown(cancel_futures=True)


def _finished(task: Task, future: "Future[Result | None] | None") -> tuple[Task, Result | None]:
    with suppress(Exception):
        return task, future.result() if future else None
    return task, None


def _start_worker(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    gc.freeze()  # A collection would copy the memory that the worker shares with its parent.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    # Once glibc has seen a block this large freed, it keeps spare memory instead of returning it to the
    # kernel after each batch of rows. Taking it back each time cost a tenth of a worker's time.
    bytes(_SPARE_HEAP_BYTES)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C, and then stops its workers.
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """A worker whose parent was killed would otherwise wait for a task for ever."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run(task: Any) -> Any:
    return _function(task)
