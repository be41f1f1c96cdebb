"""Checking a row's envelope against the digest that the row binds."""

from hashlib import sha256
from typing import Any, Literal

import msgspec

from arcaeon_instrument.ledger.canonical import Row
from arcaeon_instrument.ledger.digests import RAW_BYTES
from arcaeon_instrument.ledger.entries import Place, place_of_envelope
from arcaeon_instrument.store.protocol import Content

State = Literal["intact", "altered", "missing", "not_given"]


class Envelope(msgspec.Struct):
    subject: str | None = None
    data: dict[str, Any] = {}


_decode = msgspec.json.Decoder(Envelope).decode


def checked(content: Content | None, place: Place) -> tuple[State, bytes]:
    """The bytes are given only if they are the ones that the row binds."""
    if content is None:
        return "not_given", b""
    found = content.read(place)
    if found is None:
        return "missing", b""
    return (
        ("intact", found) if place.digest == f"{RAW_BYTES}:{sha256(found).hexdigest()}" else ("altered", b"")
    )


def opened(content: Content | None, row: Row) -> tuple[State, Envelope]:
    """The envelope is empty unless it is intact."""
    place = place_of_envelope(row)
    state, found = checked(content, place) if place else ("not_given", b"")
    try:
        return state, _decode(found) if found else Envelope()
    except (ValueError, RecursionError, msgspec.MsgspecError):
        return "altered", Envelope()
