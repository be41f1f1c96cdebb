"""What every reader of a store needs: its ledgers, their first rows, and the content that rows bind.

The verifier, searches, packs and erasure all read through this module, so they agree on whether a piece of
content is intact, altered, missing or erased.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from hashlib import sha256
from typing import Literal

import msgspec

from arcaeon_instrument._internal.ledger.canonical import RAW_BYTES, Row
from arcaeon_instrument._internal.ledger.entries import Place, erased_by, place_of_envelope, pseudonym
from arcaeon_instrument._internal.ledger.names import LedgerName, any_matches
from arcaeon_instrument._internal.store.protocol import Content, Store
from arcaeon_instrument._internal.store.queries import first_row
from arcaeon_instrument.errors import InvalidInputError

MISSING_LEDGER = "the ledger's file is missing"

# This is a name or a pattern, or several of them. If there is none, every namespace is meant.
Namespaces = str | Sequence[str] | None

# "not_given" means that this copy of the store came without its private part.
ContentState = Literal["intact", "altered", "missing", "erased", "not_given"]


def ledgers_of(store: Store, namespaces: Namespaces = None) -> list[LedgerName]:
    """Returns the ledgers of these namespaces. Raises if a name or a pattern has none, as after a typo."""
    names = store.ledgers()
    if not names:
        raise InvalidInputError(f"there are no ledgers in {store.location}; name a store with --store")
    patterns = [namespaces] if isinstance(namespaces, str) else namespaces or ["*"]
    wanted: set[LedgerName] = set()
    for pattern in patterns:
        found = [name for name in names if any_matches([pattern], name.namespace)]
        if not found:
            raise InvalidInputError(f"{store.location} has no namespace {pattern!r}")
        wanted.update(found)
    return [name for name in names if name in wanted]


def recovered_ledgers(store: Store, namespaces: Namespaces = None) -> list[LedgerName]:
    """Returns the same ledgers, after putting back any rows that a power cut left only in a journal."""
    names = ledgers_of(store, namespaces)
    for name in filter(store.needs_recovery, names):
        with closing(store.writer(name.namespace)) as writer:
            writer.settle()
    return names


def exists(store: Store, name: LedgerName) -> bool:
    try:
        with store.snapshot(name):
            return True
    except FileNotFoundError:
        return False


def opening_of(store: Store, name: LedgerName) -> Row:
    """Returns the ledger's `ledger.open` row, unchecked, or an empty row if it has none."""
    with suppress(OSError), store.snapshot(name) as snapshot:
        row = first_row(snapshot) or {}
        return row if row.get("op") == "ledger.open" else {}
    return {}


def pseudonym_in(store: Store, subject: str) -> str:
    """Returns the pseudonym under which this store's rows name the subject."""
    key = store.subject_key()
    if key is None:
        raise InvalidInputError(
            "finding a subject needs the store's private/subject.key, or ARCAEON_SUBJECT_KEY"
        )
    return pseudonym(key, subject)


def erasure_keys(row: Row) -> list[str]:
    """Returns a short key for each envelope and each day that an `erased` row names."""
    return [name[-32:] for name in erased_by(row)]


class ContentReader:
    """Reads a namespace's envelopes, and compares each with the digest that its row binds.

    The state "erased" means only that some `erased` row claims the envelope. This class does not check that
    row. The verifier does, and it finds the row again by `erasure_key_for`.
    """

    def __init__(self, content: Content | None) -> None:
        self._content = content
        self._erased: set[str] = set()

    def read(self, place: Place) -> tuple[ContentState, bytes]:
        """Returns the state, and the bytes only if they are the ones that the row binds."""
        if self._content is None:
            return "not_given", b""
        found = self._content.read(place)
        if found is not None and place.digest == f"{RAW_BYTES}:{sha256(found).hexdigest()}":
            return "intact", found
        found = found or b""
        is_gone = not found.strip(b" ")
        # After a crash, or while an erasure runs, an envelope may be only partly overwritten with spaces.
        is_partly_gone = found.startswith(b" ") or found.endswith(b" ")
        if (is_gone or is_partly_gone) and self.erasure_key_for(place):
            return "erased", b""
        return ("missing" if is_gone else "altered"), b""

    def read_bound_by(self, row: Row) -> tuple[ContentState, bytes]:
        place = place_of_envelope(row)
        return self.read(place) if place else ("not_given", b"")

    def erasure_key_for(self, place: Place) -> str | None:
        """Returns the key by which an `erased` row names this envelope or its day, if any row does."""
        keys = (place.digest[-32:], place.day)
        if self._content is not None and self._erased.isdisjoint(keys):
            # An erasure writes its row before it touches any content, so the row is there by now.
            for row in self._content.new_erasures():
                self._erased.update(erasure_keys(row))
        return next((key for key in keys if key in self._erased), None)


@contextmanager
def content_reader(store: Store, namespace: str) -> Iterator[ContentReader]:
    with store.content(namespace) as content:
        yield ContentReader(content)


class ErasurePlan(msgspec.Struct):
    """An erasure in one namespace that has been decided on. It holds no content except the reason."""

    namespace: str
    places: list[Place] = []
    days: list[str] = []
    calls: int = 0
    unfinished: int = 0  # The ends of these calls may still be written.
    pseudonym: str | None = None
    reason: bytes = b"{}"  # This is the `data` of the `erased` row's envelope.
    has_rows: bool = False


def unfinished_erasures(store: Store) -> Iterator[tuple[str, ErasurePlan]]:
    """Yields each saved plan that has not been finished, with the name that it is saved under."""
    plans = store.key_values("erasures")
    for name in plans.names():
        # A file that does not parse is a draft that a crash left behind.
        with suppress(ValueError, msgspec.MsgspecError):
            yield name, msgspec.json.decode(plans.read(name) or b"", type=ErasurePlan)
