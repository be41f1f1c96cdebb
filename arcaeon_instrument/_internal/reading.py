"""What every reader of a store needs: its ledgers, their first rows, and the content that rows bind.

The verifier, searches, packs and erasure all read through this module, so they agree on whether a piece of
content is intact, altered, missing or erased.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from typing import Literal

import msgspec

from arcaeon_instrument._internal.ledger.canonical import RAW_BYTES, Row
from arcaeon_instrument._internal.ledger.encryption import (
    ENCRYPTED,
    KEY_ID,
    WrappedKey,
    clear_header,
    decrypt,
)
from arcaeon_instrument._internal.ledger.entries import (
    Place,
    erased_by,
    keys_destroyed_by,
    place_of_envelope,
    pseudonym,
    pseudonyms_of,
)
from arcaeon_instrument._internal.ledger.names import LedgerName, any_matches
from arcaeon_instrument._internal.store.keyring import CONTENT_KEY_VARIABLE, Ciphers
from arcaeon_instrument._internal.store.protocol import Content, Store
from arcaeon_instrument._internal.store.queries import first_row
from arcaeon_instrument._internal.store.rules import RESTORED
from arcaeon_instrument.errors import ArcaeonError, InvalidInputError

RETIRED_NOTE = "retired."  # Among the erasures, a name that starts with this is a note, and not a plan.
MISSING_LEDGER = "the ledger's file is missing"

# This is a name or a pattern, or several of them. If there is none, every namespace is meant.
Namespaces = str | Sequence[str] | None

# "not_given" means that this copy of the store came without its private part. "encrypted" means that the
# content and its data key are there, but this host has no content key.
ContentState = Literal["intact", "altered", "missing", "erased", "not_given", "encrypted"]
NO_CONTENT_KEY = f"the content is encrypted, and {CONTENT_KEY_VARIABLE} is not set"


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


def is_left_out_of_restore(store: Store, name: LedgerName) -> bool:
    """Returns whether the store says that it was restored from a later generation on. Nobody signs that."""
    with suppress(ArcaeonError, OSError, ValueError):
        return name.generation < int(store.key_values(RESTORED).read(f"{name.namespace}.first") or 0)
    return False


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


def follows_damage(store: Store, name: LedgerName) -> bool:
    """Returns whether this generation was started because the one before it was unfit to write to."""
    return opening_of(store, name).get("reason") not in (None, "rotated")


def pseudonym_in(store: Store, subject: str) -> str:
    """Returns the pseudonym under which this store's rows name the subject."""
    key = store.subject_key()
    if key is None:
        raise InvalidInputError(
            "finding a subject needs the store's private/subject.key, or ARCAEON_SUBJECT_KEY"
        )
    return pseudonym(key, subject)


def erasure_keys(row: Row) -> list[str]:
    """Returns a short key for each envelope, day and data key that an `erased` row names.

    An erasure cannot list the envelopes of a retired generation, but it destroys their data keys. Such a key
    accounts only for rows of the erasure's own subject, because anyone can put its id into a stored line.
    """
    of_subjects = [f"{key} {subject}" for key in keys_destroyed_by(row) for subject in pseudonyms_of(row)[:1]]
    return [name[-32:] for name in erased_by(row)] + of_subjects


class Erasures:
    """What a namespace's `erased` rows name. It searches each part of the ledgers only once."""

    def __init__(self, content: Content | None) -> None:
        self._content = content
        self._keys: set[str] = set()

    def first_named(self, keys: Sequence[str]) -> str | None:
        """Returns the first of these that is among some row's `erasure_keys`."""
        if self._content is not None and self._keys.isdisjoint(keys):
            # An erasure writes its row before it touches any content, so the row is there by now.
            for row in self._content.new_erasures():
                self._keys.update(erasure_keys(row))
        return next((key for key in keys if key in self._keys), None)


class ContentReader:
    """Reads and decrypts a namespace's envelopes, and compares each with the digest that its row binds.

    The state "erased" means only that some `erased` row claims the envelope. This class does not check that
    row. The verifier does, and it finds the row again by `erasure_key_for`.
    """

    def __init__(
        self, content: Content | None, ciphers: Ciphers | None = None, erasures: Erasures | None = None
    ) -> None:
        self._content, self._ciphers = content, ciphers
        self._erasures = erasures or Erasures(content)
        # If the data key of the last line that was not intact is gone, an erasure may name it like this.
        self._lost_key: list[str] = []

    def read(self, place: Place, row: Row | None = None) -> tuple[ContentState, bytes]:
        """Returns the state, and the bytes only if they are the ones that the row binds.

        Raises if this host has the wrong content key, since that says nothing about the content.
        """
        if self._content is None:
            return "not_given", b""
        envelope = found = self._content.read(place)
        if found and self._ciphers and found.startswith(ENCRYPTED):
            cipher = self._ciphers.for_line(found, place.day)
            if not isinstance(cipher, str):
                envelope = decrypt(found, cipher)
            elif is_line_for(place, found):
                if cipher == "encrypted":
                    return "encrypted", b""
                # Without its data key, the content is as good as gone.
                key_id = found[KEY_ID].decode(errors="replace")
                lost_key = [f"{key_id} {subject}" for subject in pseudonyms_of(row or {})]
                return self._state_of_absent(place, b"", lost_key), b""
        # GCM does not commit to its key, so a line that decrypts is still compared with its row.
        if envelope is not None and place.digest == f"{RAW_BYTES}:{sha256(envelope).hexdigest()}":
            return "intact", envelope
        return self._state_of_absent(place, found or b"", []), b""

    def _state_of_absent(self, place: Place, found: bytes, lost_key: list[str]) -> ContentState:
        self._lost_key = lost_key
        is_gone = not found.strip(b" ")
        # After a crash, or while an erasure runs, an envelope may be only partly overwritten with spaces.
        is_partly_gone = found.startswith(b" ") or found.endswith(b" ")
        if (is_gone or is_partly_gone) and self.erasure_key_for(place):
            return "erased"
        return "missing" if is_gone else "altered"

    def read_bound_by(self, row: Row) -> tuple[ContentState, bytes]:
        place = place_of_envelope(row)
        return self.read(place, row) if place else ("not_given", b"")

    def erasure_key_for(self, place: Place) -> str | None:
        """Returns the key by which an `erased` row names the envelope that was just read, if any does."""
        return self._erasures.first_named((place.digest[-32:], place.day, *self._lost_key))


def is_line_for(place: Place, line: bytes) -> bool:
    """Returns whether an encrypted line is whole, and says that it holds the envelope of this place."""
    header = clear_header(line)
    return header is not None and place.digest == f"{RAW_BYTES}:{header.digest}" and line.endswith(b'"}')


@contextmanager
def content_reader(store: Store, namespace: str) -> Iterator[ContentReader]:
    with store.content(namespace) as content:
        yield ContentReader(content, Ciphers(store, namespace))


def folder_holds(store: Store, text: bytes) -> bool:
    """Returns whether any file of a folder has this text, or any of its envelopes once it is decrypted."""
    if any(text in path.read_bytes() for path in Path(store.location).rglob("*") if path.is_file()):
        return True
    for namespace in {name.namespace for name in store.ledgers()}:
        ciphers = Ciphers(store, namespace)
        for day, _, line in store.stored_lines(namespace):
            cipher = ciphers.for_line(line, day) if line.startswith(ENCRYPTED) else "gone"
            if cipher == "encrypted":
                raise InvalidInputError(f"{store.location} cannot be searched, since {NO_CONTENT_KEY}")
            if cipher != "gone" and text in (decrypt(line, cipher) or b""):
                return True
    return False


class ErasurePlan(msgspec.Struct):
    """An erasure in one namespace that has been decided on. It holds no content except the reason."""

    namespace: str
    places: list[Place] = []
    days: list[str] = []
    retired: list[str] = []  # These are the digests of envelopes that are left only in copies.
    keys: dict[str, set[str]] = {}  # These are the ids of the data keys to destroy, by day.
    # These count the envelopes whose copies stay readable: they have no key, or one that others need.
    unencrypted: int = 0
    under_shared_keys: int = 0
    calls: int = 0
    unfinished: int = 0  # The ends of these calls may still be written.
    pseudonym: str | None = None
    reason: bytes = b"{}"  # This is the `data` of the `erased` row's envelope.
    reason_key: WrappedKey | None = None  # If a saved plan has this, its reason is encrypted under it.
    has_rows: bool = False
    by: str | None = None
    holds: list[str] | None = None  # These holds were in force when the plan was made.


def unfinished_erasures(store: Store) -> Iterator[tuple[str, ErasurePlan]]:
    """Yields each saved plan that has not been finished, with the name that it is saved under."""
    plans = store.key_values("erasures")
    for name in (name for name in plans.names() if not name.startswith(RETIRED_NOTE)):
        # A file that does not parse is a draft that a crash left behind.
        with suppress(ValueError, msgspec.MsgspecError):
            yield name, msgspec.json.decode(plans.read(name) or b"", type=ErasurePlan)
