"""One thread writes for all the threads that wait."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from helpers import eventually, rows

from arcaeon_instrument._internal.ledger.entries import Entry
from arcaeon_instrument._internal.store.folder import journal, writer
from arcaeon_instrument._internal.store.opening import open_store


@pytest.mark.parametrize(("owner", "step"), [(journal.Syncer, "appended"), (writer, "tell_written")])
def test_an_interrupt_after_the_write_doubles_nobodys_row(store, monkeypatch, owner, step):
    def interrupt(*_):
        monkeypatch.setattr(owner, step, real)
        raise KeyboardInterrupt

    def queue_three_appends():
        futures = [pool.submit(shared.append, [Entry({"op": "note", "n": n})]) for n in range(3)]
        eventually(lambda: len(shared._batcher._waiting) == 3)
        return futures

    real = getattr(owner, step)
    with closing(open_store(store).writer("billing")) as shared, ThreadPoolExecutor(3) as pool:
        before = shared.append([Entry({"op": "first"})])
        monkeypatch.setattr(owner, step, interrupt)
        appends = shared._batcher.run_alone(queue_three_appends)
        marks = [each.result() for each in appends if not each.exception()]
    assert len(marks) == 2
    assert min(marks) > before  # Otherwise their syncs would be skipped.
    assert sorted(row["n"] for row in rows(store) if row["op"] == "note") == [0, 1, 2]
