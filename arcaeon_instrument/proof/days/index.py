"""The index of sealed days, and getting each day its anchors. The index describes; only the files prove."""

import time
from collections.abc import Iterable
from contextlib import suppress
from hashlib import sha256
from importlib.util import find_spec
from typing import Literal

import msgspec

from arcaeon_instrument.errors import InvalidInputError, WitnessError
from arcaeon_instrument.ledger import clock
from arcaeon_instrument.ledger.runs import seconds
from arcaeon_instrument.proof.days.day_file import Day, day_after, days_on
from arcaeon_instrument.proof.witnesses.connection import Connection
from arcaeon_instrument.store.protocol import Shelf, Store

INDEX = "index.json"
ON_TIME_SECONDS = 86_400


def require_anchors_extra() -> None:
    if not (find_spec("opentimestamps") and find_spec("rfc3161_client")):
        raise InvalidInputError("anchors need an extra: pip install 'arcaeon-instrument[anchors]'")


def seconds_after(day: str, moment: float) -> float:
    return moment - seconds(f"{day_after(day)}T00:00Z")


class Anchor(msgspec.Struct):
    # `attested` names a Bitcoin block and `stamped` holds a token. Neither has been verified by saying so.
    status: Literal["missing", "pending", "attested", "stamped"] = "missing"
    at: str | None = None
    late: bool = False


class Listed(msgspec.Struct):
    date: str
    root: str
    chain_hash: str
    n_runs: int
    late_runs: int
    sha256: str
    ots: Anchor | None = None  # None if none was asked for
    tsr: Anchor | None = None


class _Index(msgspec.Struct):
    days: list[Listed]


def read_index(shelf: Shelf) -> dict[str, Listed]:
    with suppress(ValueError, msgspec.MsgspecError):
        return {day.date: day for day in msgspec.json.decode(shelf.read(INDEX) or b"", type=_Index).days}
    return {}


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
            index = {day: known.get(day) or _listed(shelf, day) for day in days_on(shelf)}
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
            encoded = msgspec.json.encode(_Index(list(index.values()))) + b"\n"
            if index and encoded != shelf.read(INDEX):
                shelf.write(INDEX, encoded)
        return index, list(failures.values())

    def _anchor(self, shelf: Shelf, day: str, kind: str, anchor: Anchor) -> None:
        if anchor.status in ("attested", "stamped"):
            return
        from arcaeon_instrument.proof.days import opentimestamps, rfc3161

        data, held = shelf.read(f"{day}.json") or b"", shelf.read(f"{day}.{kind}")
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
            anchor.at, anchor.late = (
                clock.now_to_the_second(),
                seconds_after(day, time.time_ns() / 1e9) > ON_TIME_SECONDS,
            )
        anchor.status = status


def _listed(shelf: Shelf, date: str) -> Listed:
    day = Day.parse(data := shelf.read(f"{date}.json") or b"")
    late_runs = sum(each.late for each in day.leaves)
    return Listed(date, day.root, day.chain_hash, day.n_runs, late_runs, sha256(data).hexdigest())
