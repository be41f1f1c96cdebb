"""Group commit: callers that arrive while one slow write is under way share the next one.

A `Batcher` has no thread of its own. One of the waiting callers, the leader, flushes for all of them.

An exception from a signal handler can arrive almost anywhere, so no caller is ever responsible for waking
another. Callers wait only for locks that a `with` statement releases. If the leader is interrupted, the next
caller gets the lock, finds that its item has not been flushed, and becomes the leader.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Generic, TypeVar

from arcaeon_instrument._internal.forks import reset_after_fork
from arcaeon_instrument._internal.interrupts import unwind
from arcaeon_instrument._internal.store.protocol import WouldBlock
from arcaeon_instrument.errors import ArcaeonError

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Future

Item = TypeVar("Item")
Result = TypeVar("Result")


def _start_thread(job: Callable[[], None]) -> bool:
    threading.Thread(target=job, name="arcaeon-batch", daemon=True).start()
    return True


class _Request(Generic[Item]):
    __slots__ = ("error", "is_done", "items")

    def __init__(self, items: Sequence[Item]) -> None:
        self.items = items
        self.is_done = False
        self.error: Exception | None = None


class Batcher(Generic[Item]):
    """Passes the items of concurrent callers to `flush`, one batch at a time.

    An `ArcaeonError` from `flush` is raised to every caller in that batch. Any other exception may have come
    from a signal handler, so only the leader gets it, and the others flush again. `flush` must therefore be
    able to skip, or safely repeat, an item that it has seen before.

    A batch stops growing once the `weight` of its items reaches `limit`. `run_in_thread` is needed only by
    `submit_async`. It starts a job in another thread, and returns a false value if it cannot.
    """

    def __init__(
        self,
        flush: Callable[[Sequence[Item]], object],
        *,
        limit: float = float("inf"),
        weight: Callable[[Item], int] = lambda item: 1,
        run_in_thread: Callable[[Callable[[], None]], object] = _start_thread,
    ) -> None:
        self._flush = flush
        self._limit = limit
        self._weight = weight
        self._run_in_thread = run_in_thread
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        """Start afresh. The items that were waiting are the parent's to flush."""
        self._flush_lock = threading.RLock()
        # Each batch has its own lock, so that its callers can leave while the next batch is being flushed.
        self._batch_lock = threading.RLock()
        self._waiting: dict[_Request[Item], None] = {}  # oldest first
        self._from_loops: dict[AbstractEventLoop, list[tuple[Item, Future[None]]]] = {}

    def submit(self, *items: Item) -> None:
        """Return once a flush that includes these items has succeeded.

        Raises `WouldBlock` if this thread is in the middle of a flush, as a signal handler's thread can be.
        A caller that is interrupted while it waits withdraws its items, unless their flush has begun.
        """
        flush_lock = self._unless_held_here()
        try:
            if not self._waiting and flush_lock.acquire(False):  # A caller that is alone needs no queue.
                self._flush(items)
                return
        except BaseException as error:
            unwind(error)  # The next flush must not begin while this one still holds a lock of its own.
            raise
        finally:
            try:  # noqa: SIM105 (An interrupt could arrive inside `suppress`, before the release.)
                flush_lock.release()
            except RuntimeError:
                pass  # This thread did not get the lock.
        self._wait_for_flush(_Request(items))

    def submit_async(self, item: Item) -> "Future[None]":
        """Do what `submit` does, without blocking the running event loop.

        The tasks that submit during one iteration of the loop share one trip to another thread. Cancelling
        the future does not withdraw the item.
        """
        import asyncio  # A program that has no event loop is spared this import.

        loop = asyncio.get_running_loop()
        # The first callback takes all the items. Each item has one, in case an interrupt stops the first.
        loop.call_soon(self._send_from_loop, loop)
        future = loop.create_future()
        self._from_loops.setdefault(loop, []).append((item, future))
        return future

    def run_alone(self, action: Callable[..., Result], *arguments: object, wait: bool = True) -> Result:
        """Call `action` between two flushes. Without `wait`, raise `WouldBlock` if one is under way."""
        flush_lock = self._unless_held_here()
        try:
            if not flush_lock.acquire(wait):
                raise WouldBlock
            return action(*arguments)
        except BaseException as error:
            unwind(error)
            raise
        finally:
            try:  # noqa: SIM105 (The reason is the same as in `submit`.)
                flush_lock.release()
            except RuntimeError:
                pass

    def _unless_held_here(self) -> "threading.RLock":
        """Return the flush lock. Raise `WouldBlock` if this thread holds it, and would wait for itself."""
        if self._flush_lock._is_owned():  # type: ignore[attr-defined]
            raise WouldBlock
        return self._flush_lock

    def _wait_for_flush(self, own: _Request[Item]) -> None:
        try:
            self._waiting[own] = None
            with self._batch_lock:
                if not own.is_done:
                    with self._flush_lock:
                        if not own.is_done:
                            self._lead(own)
        finally:
            self._waiting.pop(own, None)
        if own.error:
            raise own.error

    def _lead(self, own: _Request[Item]) -> None:
        self._batch_lock = threading.RLock()  # Callers that arrive from now on wait for the next batch.
        batch = self._oldest_requests()
        if own not in batch:
            batch.append(own)
        failure = None
        try:
            self._flush([item for request in batch for item in request.items])
        except ArcaeonError as error:
            failure = error
        except BaseException as error:
            unwind(error)
            raise
        for request in batch:
            request.error = failure
            request.is_done = True
            self._waiting.pop(request, None)

    def _oldest_requests(self) -> list[_Request[Item]]:
        batch, weight = [], 0
        for request in self._waiting.copy():
            if weight >= self._limit:
                break
            if not request.is_done:
                batch.append(request)
                weight += sum(map(self._weight, request.items))
        return batch

    def _send_from_loop(self, loop: "AbstractEventLoop") -> None:
        if not (submitted := self._from_loops.pop(loop, None)):
            return
        futures = [future for _, future in submitted]

        def work() -> None:
            failure = None
            try:
                self.submit(*(item for item, _ in submitted))
            except Exception as error:
                failure = error
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(_resolve, futures, failure)

        try:
            if not self._run_in_thread(work):
                raise RuntimeError("no thread could be started")
        except BaseException as error:
            _resolve(futures, error)
            if not isinstance(error, Exception):
                raise


def _resolve(futures: list["Future[None]"], error: BaseException | None) -> None:
    for future in futures:
        if future.done():  # Its task was cancelled.
            continue
        if error is None:
            future.set_result(None)
        else:
            future.set_exception(error)
