"""Checking a row's envelope against the digest that the row binds."""

from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256
from typing import Any, Literal

import msgspec

from arcaeon_instrument.ledger.canonical import Row
from arcaeon_instrument.ledger.digests import RAW_BYTES
from arcaeon_instrument.ledger.entries import Place, erased_by, place_of_envelope
from arcaeon_instrument.store.protocol import Content, Store

State = Literal["intact", "altered", "missing", "erased", "not_given"]


class Envelope(msgspec.Struct):
    subject: str | None = None
    data: dict[str, Any] = {}


_decode = msgspec.json.Decoder(Envelope).decode


class Envelopes:
    """A namespace's content, and what its `erased` rows say of that."""

    def __init__(self, content: Content) -> None:
        self._content = content
        self._erased: set[str] = set()  # days, and the ends of digests

    def checked(self, place: Place) -> tuple[State, bytes]:
        found = self._content.read(place)
        if found is not None and place.digest == f"{RAW_BYTES}:{sha256(found).hexdigest()}":
            return "intact", found
        found = found or b""
        is_gone = not found.strip(b" ")
        # A crash, or a reader beside the eraser, may find it partly overwritten.
        if (is_gone or found.startswith(b" ") or found.endswith(b" ")) and self._was_erased(place):
            return "erased", b""
        return "missing" if is_gone else "altered", b""

    def _was_erased(self, place: Place) -> bool:
        if self._erased.isdisjoint(names := (place.day, place.digest[-32:])):
            for row in self._content.new_erasures():  # its row is written before any content is touched
                self._erased.update(name[-32:] for name in erased_by(row))
        return not self._erased.isdisjoint(names)


@contextmanager
def envelopes_of(store: Store, namespace: str) -> Iterator[Envelopes | None]:
    with store.content(namespace) as content:
        yield Envelopes(content) if content else None


def checked(envelopes: Envelopes | None, place: Place) -> tuple[State, bytes]:
    """The bytes are given only if they are the ones that the row binds."""
    return envelopes.checked(place) if envelopes else ("not_given", b"")


def read_envelope(envelopes: Envelopes | None, row: Row) -> tuple[State, bytes]:
    return checked(envelopes, place) if (place := place_of_envelope(row)) else ("not_given", b"")


def parsed(found: bytes) -> Envelope | None:
    try:
        return _decode(found) if found else Envelope()
    except (ValueError, RecursionError, msgspec.MsgspecError):
        return None
