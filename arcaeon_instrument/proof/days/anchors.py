"""Getting each sealed day its timestamps, and its place in the index."""

import time
from collections.abc import Iterable
from typing import Literal

from arcaeon_instrument import forks
from arcaeon_instrument.errors import InvalidInputError, WitnessError
from arcaeon_instrument.ledger import clock
from arcaeon_instrument.proof.days.day_file import days_on
from arcaeon_instrument.proof.days.index import (
    ON_TIME_SECONDS,
    Anchor,
    Listed,
    listed_for,
    read_index,
    require_anchors_extra,
    seconds_after,
    write_index,
)
from arcaeon_instrument.proof.witnesses.connection import Connection
from arcaeon_instrument.store.protocol import Shelf, Store


class Anchors:
    def __init__(self, calendars: Iterable[str] = (), authority: str | None = None) -> None:
        self._calendars = [Connection(url) for url in calendars]
        self._authority = Connection(authority) if authority else None
        if self._calendars or self._authority:
            require_anchors_extra()

    def bring_up_to_date(self, store: Store) -> tuple[dict[str, Listed], list[str]]:
        """List new days, stamp unstamped ones, and upgrade pending ones. Also gives what failed."""
        shelf, failures = store.shelf("days"), {}
        with store.sealing():
            known = read_index(shelf)
            index = {day: known.get(day) or listed_for(shelf, day) for day in days_on(shelf)}
            for listed in reversed(index.values()):
                for kind, wanted in (("ots", self._calendars), ("tsr", self._authority)):
                    if wanted:
                        anchor = getattr(listed, kind) or Anchor()
                        setattr(listed, kind, anchor)
                        try:
                            if kind not in failures:  # a service that is down is tried once
                                self._anchor(shelf, listed.date, kind, anchor)
                        except (WitnessError, InvalidInputError) as error:
                            failures[kind] = f"{listed.date}.{kind} is {anchor.status}: {error}"
            write_index(shelf, index)
        return index, list(failures.values())

    def _anchor(self, shelf: Shelf, day: str, kind: str, anchor: Anchor) -> None:
        held = shelf.read(f"{day}.{kind}")
        anchor.status = anchor.status if held else "missing"
        if anchor.status in ("attested", "stamped"):
            return
        with forks.postponed():
            from arcaeon_instrument.proof.days import opentimestamps, rfc3161

        data = shelf.read(f"{day}.json") or b""
        if kind == "ots":
            stamp = (
                opentimestamps.upgrade(held, self._calendars)
                if held
                else opentimestamps.stamp(data, self._calendars)
            )
            status: Literal["pending", "attested", "stamped"] = (
                "attested" if opentimestamps.attestations(stamp, data) else "pending"
            )
        else:
            assert self._authority is not None
            stamp, status = held or rfc3161.stamp(data, self._authority), "stamped"
        if stamp != held:
            shelf.write(f"{day}.{kind}", stamp)
        if anchor.status == "missing":
            anchor.at = clock.now_to_the_second()
            anchor.late = seconds_after(day, time.time_ns() / 1e9) > ON_TIME_SECONDS
        anchor.status = status
