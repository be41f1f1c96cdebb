"""Rows with content. The content goes into a salted envelope, and the row binds that by its digest."""

import os
import re
from collections.abc import Sequence
from hashlib import sha256
from typing import Literal, NamedTuple

import msgspec

from arcaeon_instrument.ledger.canonical import Row, plain_body
from arcaeon_instrument.ledger.chain import seal
from arcaeon_instrument.ledger.digests import RAW_BYTES, artefact
from arcaeon_instrument.ledger.subjects import pseudonym

FORMAT = 1
UNKNOWN_TOOL = "<unknown>"  # in a row, for a name that only a model gave

Status = Literal["ok", "error", "cancelled", "paused", "denied", "not_run"]

_encode = msgspec.json.Encoder().encode
_DAY = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")


class Subject(NamedTuple):
    id: str
    keep_id: bool  # if not, the envelope has the pseudonym in its place


class Entry(NamedTuple):
    """A row that still lacks `ts`, `chain`, `artefact` and `subject`, with its envelope's `data` as JSON."""

    row: Row
    data: bytes | None = None
    subject: Subject | None = None


class Place(NamedTuple):
    """Where a row says that its envelope is."""

    day: str
    offset: int
    length: int
    digest: str


def encode_entries(
    entries: Sequence[Entry], *, chain: str, ts: str, offset: int, subject_key: bytes
) -> tuple[bytes, bytes, str]:
    """The rows, the envelopes that go at `offset` of the day's content, and the new chain value."""
    lines: list[bytes] = []
    envelopes: list[bytes] = []
    for fields, data, subject in entries:
        row = {**fields, "ts": ts}
        if subject:
            row["subject"] = pseudonym(subject_key, subject.id)
        if data is not None:
            envelope = _encode(
                {
                    "salt": os.urandom(16).hex(),
                    "call": row.get("call"),
                    "subject": subject.id if subject and subject.keep_id else row.get("subject"),
                    "kind": row["op"],
                    "data": msgspec.Raw(data),
                }
            )
            where = {"kind": "envelope", "day": ts[:10], "offset": offset, "content_length": len(envelope)}
            row["artefact"] = artefact(RAW_BYTES, sha256(envelope).hexdigest(), None, ts, where)
            envelopes += (envelope, b"\n")
            offset += len(envelope) + 1
        line, chain = seal(chain, plain_body(row))
        lines.append(line)
    return b"".join(lines), b"".join(envelopes), chain


def place_of_envelope(row: Row) -> Place | None:
    """None if the row binds no envelope. The row may be anyone's, so `day` is never taken on trust."""
    try:
        bound = row["artefact"]
        where = bound["source_meta"]
        place = Place(where["day"], where["offset"], where["content_length"], bound["digest"])
        well_formed = (
            where["kind"] == "envelope"
            and _DAY.fullmatch(place.day)
            and type(place.offset) is type(place.length) is int
            and place.offset >= 0 <= place.length
            and type(place.digest) is str
        )
    except (KeyError, TypeError):
        return None
    return place if well_formed else None
