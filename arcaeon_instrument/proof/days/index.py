"""The index of sealed days. It describes; only the files prove."""

from contextlib import suppress
from hashlib import sha256
from importlib.util import find_spec
from typing import Literal

import msgspec

from arcaeon_instrument.errors import InvalidInputError
from arcaeon_instrument.ledger.runs import seconds
from arcaeon_instrument.proof.days.day_file import Day, day_after
from arcaeon_instrument.store.protocol import Shelf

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


def write_index(shelf: Shelf, index: dict[str, Listed]) -> None:
    encoded = msgspec.json.encode(_Index(list(index.values()))) + b"\n"
    if index and encoded != shelf.read(INDEX):
        shelf.write(INDEX, encoded)


def listed_for(shelf: Shelf, date: str) -> Listed:
    day = Day.parse(data := shelf.read(f"{date}.json") or b"")
    late_runs = sum(each.late for each in day.leaves)
    return Listed(date, day.root, day.chain_hash, day.n_runs, late_runs, sha256(data).hexdigest())
