"""Building large stores quickly.

One call is really recorded. Its rows are the pattern for all the others, which go to the store's own writer
in batches. So the store is what recording each call would have made, but for the number of its checkpoints.
"""

import json
import os
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
from timing import earlier

from arcaeon_instrument import Recorder, context, record_tool
from arcaeon_instrument._internal.ledger import clock
from arcaeon_instrument._internal.ledger.canonical import Row
from arcaeon_instrument._internal.ledger.entries import Entry, Subject
from arcaeon_instrument._internal.proof.signing import CheckpointSigner
from arcaeon_instrument._internal.search.filters import Filter
from arcaeon_instrument._internal.search.finder import searching
from arcaeon_instrument._internal.store.opening import open_store

_CALLS_IN_A_BATCH = 100
_CALLS_BETWEEN_CHECKPOINTS = 10_000
_ADDED_BY_THE_WRITER = ("artefact", "chain", "subject", "ts")


def _pattern() -> list[tuple[Row, Row]]:
    """Returns the two rows of a small call, each with its envelope's data."""
    with TemporaryDirectory() as store:
        with Recorder("billing", store=store, durability="os") as recorder, context(subject="customer"):
            record_tool(lambda invoice, cents: "refunded", recorder=recorder, name="refund")("INV-0", 0)
        with searching(open_store(store)) as search:
            ((_, rows),) = search.calls_with_rows(Filter())
    return [
        (
            {key: value for key, value in each.row.items() if key not in _ADDED_BY_THE_WRITER},
            json.loads(each.content)["data"],
        )
        for each in rows
    ]


def fill(store: Path, calls_a_day: int, subject_of: Callable[[int], str], days: int = 1) -> Path:
    """Writes the calls of the last days, and returns the ledger. `subject_of` is given each call's number."""
    (start, asked), (end, answered) = _pattern()
    result = msgspec.json.encode(answered)

    def entries_of(number: int) -> tuple[Entry, Entry]:
        call, subjects = os.urandom(16).hex(), [Subject(subject_of(number), keep_id=True)]
        arguments = msgspec.json.encode(asked | {"arguments": {"invoice": f"INV-{number}", "cents": number}})
        return (
            Entry(start | {"call": call, "at": clock.now()}, arguments, subjects, os.urandom(16).hex()),
            Entry(end | {"call": call}, result, subjects, os.urandom(16).hex()),
        )

    opened = open_store(store)
    with closing(opened.writer("billing")) as writer:
        signer = CheckpointSigner(opened, writer)
        for days_ago in reversed(range(days)):
            with earlier(days_ago):
                for first in range(0, calls_a_day, _CALLS_IN_A_BATCH):
                    last = min(first + _CALLS_IN_A_BATCH, calls_a_day)
                    writer.append([entry for number in range(first, last) for entry in entries_of(number)])
                    if last == calls_a_day or last % _CALLS_BETWEEN_CHECKPOINTS == 0:
                        signer.checkpoint()
    return store / "ledgers" / "billing.jsonl"
