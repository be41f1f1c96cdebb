"""Finding the rows of runs in a stretch of a ledger, without parsing the others."""

from collections.abc import Iterator

import msgspec

from arcaeon_instrument.ledger.canonical import Row
from arcaeon_instrument.ledger.lines import split_lines
from arcaeon_instrument.store.protocol import Snapshot

_decode = msgspec.json.Decoder(dict).decode


def run_rows(snapshot: Snapshot, start: int, end: int | None = None, run: str = "") -> Iterator[Row]:
    """Those of the run whose id starts with `run`. They are not checked here."""
    mark = f'"run": "{run}'.encode()
    for lines in split_lines(snapshot.chunks(start, end)):
        for line in lines:
            if line.find(mark) >= 0:
                try:
                    row = _decode(line)
                except (ValueError, RecursionError, msgspec.MsgspecError):
                    continue
                if type(row.get("run")) is str and row["run"].startswith(run):
                    yield row


def end_of_whole_rows(snapshot: Snapshot) -> int:
    return snapshot.size - len(next(snapshot.lines_backward()))
