"""The group commit that every writer shares."""

import asyncio
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import eventually, run_python

from arcaeon_instrument._internal.store.batching import Batcher
from arcaeon_instrument._internal.store.protocol import WouldBlock
from arcaeon_instrument.errors import StoreUnavailableError


class SlowDisk:
    """Keeps each batch. The first flush waits until it is released, and the second can fail."""

    def __init__(self, error=None, **options):
        self.batches = []
        self.released = threading.Event()
        self.error = error
        self.batcher = Batcher(self.flush, **options)

    def flush(self, items):
        self.batches.append(list(items))
        assert self.released.wait(20)
        if len(self.batches) == 2 and self.error:
            raise self.error

    def submit_behind_a_flush(self, count):
        """Return the exception of each of `count` callers that had to wait, or None."""
        with ThreadPoolExecutor(count + 1) as pool:
            pool.submit(self.batcher.submit, "first")
            eventually(lambda: self.batches)
            waiting = [pool.submit(self.batcher.submit, number) for number in range(count)]
            eventually(lambda: len(self.batcher._waiting) == count)
            self.released.set()
        return [each.exception() for each in waiting]


def test_callers_that_wait_share_the_next_flush():
    disk = SlowDisk()
    assert disk.submit_behind_a_flush(8) == [None] * 8
    assert [sorted(batch) for batch in disk.batches] == [["first"], list(range(8))]


def test_a_batch_stops_growing_at_its_limit():
    disk = SlowDisk(limit=20, weight=lambda item: 10)
    assert disk.submit_behind_a_flush(8) == [None] * 8
    assert sorted(item for batch in disk.batches[1:] for item in batch) == list(range(8))
    assert max(map(len, disk.batches)) <= 3  # The leader's own item may come on top.


def test_a_failure_of_the_store_reaches_the_whole_batch():
    disk = SlowDisk(StoreUnavailableError("down"))
    assert disk.submit_behind_a_flush(4) == [disk.error] * 4
    assert len(disk.batches) == 2


@pytest.mark.parametrize("error", [TimeoutError(), KeyboardInterrupt()])
def test_what_a_signal_handler_may_have_raised_reaches_only_the_leader(error):
    disk = SlowDisk(error)
    outcomes = disk.submit_behind_a_flush(4)
    assert outcomes.count(error) == 1
    assert sorted(disk.batches[2]) == [number for number in range(4) if outcomes[number] is None]


def test_a_thread_never_waits_for_itself():
    def flush(items):
        for again in (batcher.submit, batcher.run_alone):
            with pytest.raises(WouldBlock):
                again(print)
        flushed.extend(items)

    flushed = []
    batcher = Batcher(flush)
    batcher.submit(1)
    assert flushed == [1]


def test_a_forked_child_neither_waits_for_nor_repeats_its_parents_flush():
    disk = SlowDisk()
    with ThreadPoolExecutor(2) as pool:
        pool.submit(disk.batcher.submit, "first")
        eventually(lambda: disk.batches)
        pool.submit(disk.batcher.submit, "waiting")
        eventually(lambda: disk.batcher._waiting)
        with pytest.raises(WouldBlock):
            disk.batcher.run_alone(print, wait=False)
        child = os.fork()
        if not child:
            disk.released = threading.Event()
            disk.released.set()
            disk.batcher.submit("child")
            os._exit(disk.batches != [["first"], ["child"]])
        disk.released.set()
    assert os.waitpid(child, 0)[1] == 0


def test_tasks_share_a_flush_and_its_failure():
    disk = SlowDisk(OSError("full"))
    disk.released.set()

    async def submit_five():
        futures = [disk.batcher.submit_async(number) for number in range(5)]
        futures[0].cancel()
        return await asyncio.gather(*futures[1:], return_exceptions=True)

    assert asyncio.run(submit_five()) == [None] * 4
    assert asyncio.run(submit_five()) == [disk.error] * 4
    assert disk.batches == [list(range(5))] * 2


def test_a_task_is_told_when_there_is_no_thread():
    async def submit():
        await Batcher(print, run_in_thread=lambda job: None).submit_async(1)

    with pytest.raises(RuntimeError, match="no thread"):
        asyncio.run(submit())


def test_a_storm_of_signals_leaves_no_lock_held_and_loses_nothing():
    run_python(
        """
        import faulthandler, itertools, signal, threading, time
        from arcaeon_instrument._internal.store.batching import Batcher

        faulthandler.dump_traceback_later(60, exit=True)
        flushed, is_armed, interrupts, faults = set(), False, 0, []

        def flush(items):
            time.sleep(0)
            flushed.update(items)

        def interrupt(*_):
            global is_armed
            if is_armed:
                is_armed = False
                raise TimeoutError

        def keep_submitting(name):
            for number in itertools.takewhile(lambda _: interrupts < 1500, itertools.count()):
                batcher.submit((name, number))
                if (name, number) not in flushed:
                    faults.append("returned early")
                time.sleep(0.0002)

        batcher = Batcher(flush)
        threading.excepthook = faults.append
        threads = [threading.Thread(target=keep_submitting, args=[name]) for name in "abc"]
        for thread in threads:
            thread.start()
        signal.signal(signal.SIGALRM, interrupt)
        signal.setitimer(signal.ITIMER_REAL, 0.0003, 0.0003)
        while interrupts < 1500:
            try:
                is_armed = True
                while True:
                    batcher.submit(0)
                    batcher.run_alone(int)
            except TimeoutError:
                interrupts += 1
        signal.setitimer(signal.ITIMER_REAL, 0)
        for thread in threads:
            thread.join()
        assert batcher.run_alone(int, wait=False) == 0 and not faults, faults
        """
    )
