"""The rules that every kind of store follows.

They say where keys come from, which names a store recognises, when a namespace needs a new generation, and
which content goes when generations are retired. Each store gathers the facts in its own way, and decides
here.
"""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import NamedTuple

from arcaeon_instrument._internal.ledger import clock
from arcaeon_instrument._internal.ledger.canonical import Row
from arcaeon_instrument._internal.ledger.chain import ChainWalk
from arcaeon_instrument._internal.ledger.entries import Place, opening_row, place_of_envelope
from arcaeon_instrument._internal.ledger.lines import CheckpointRecord
from arcaeon_instrument._internal.ledger.names import LedgerName
from arcaeon_instrument._internal.store.protocol import Identity, Snapshot
from arcaeon_instrument.errors import InvalidInputError

SUBJECT_KEY_VARIABLE = "ARCAEON_SUBJECT_KEY"
SIGNING_KEY_VARIABLE = "ARCAEON_SIGNING_KEY"
SHORTEST_KEY = 32


DATE = r"[0-9]{4}-[0-9]{2}-[0-9]{2}"
# These two collections of key-value data hold the day seals, under names that match these patterns.
SEAL_NAMES = {"days": rf"index\.json|{DATE}\.(json|ots|tsr)", "openings": rf"{DATE}\.json"}
# These two hold the sealer's progress and the receiver's access keys. They are not copied with a store.
LOCAL_COLLECTIONS = ("spool", "access")
# This one has the size of each day of content that was erased, under the name `NAMESPACE.DAY`. A host whose
# clock is slow continues that day from there, so that its envelopes do not land where older rows point.
DAY_ENDS = "day_ends"
# `restore` notes here what it has left out. The value under `NAMESPACE.first` is the first generation that it
# was asked for. Anyone who can write to the store can add such a note, so `verify` still expects the rest.
RESTORED = "restored"
WITHOUT_KEYRING = "without_keyring"

Opener = Callable[[LedgerName], AbstractContextManager[Snapshot]]


# These are what shells, templates and secret managers leave behind when nothing replaces them with a key.
_REFERENCE = re.compile(
    r"""["']?(\$\{.*\}|\$\(.*\)|\$[A-Z_][A-Z0-9_]*|\{\{.*\}\}|%[A-Z_][A-Z0-9_]*%|<[\w -]+>"""
    r"""|arn:aws[\w-]*:.*|vault:.*|[a-z+]+://.*|@Microsoft\.KeyVault\(.*)["']?"""
)


def key_setting(variable: str) -> str:
    """Return the value of a key's variable. Refuse a reference, which anyone who sees it could use."""
    supplied = os.environ.get(variable, "").strip()
    if _REFERENCE.fullmatch(supplied):
        raise InvalidInputError(
            f"{variable} holds a reference to a secret, such as ${{NAME}} or an ARN, that nothing has "
            "replaced; give the key itself"
        )
    return supplied


def find_key(variable: str, kept_at: Path | None) -> bytes | None:
    """Return the key that an environment variable holds, or that is in the file that it names.

    If the variable is not set, return the key in the file `kept_at`, if that can be read.
    """
    supplied = key_setting(variable)
    if not supplied:
        return _key_in_file(kept_at) if kept_at and os.access(kept_at, os.R_OK) else None
    if os.path.isfile(supplied):
        return _key_in_file(Path(supplied))
    # A mistyped path must not become a key. Base64 has slashes too, but 32 bytes of it end in "=".
    if ("/" in supplied or "\\" in supplied) and not supplied.endswith("="):
        raise InvalidInputError(f"{variable} looks like a path, but there is no such file")
    return _long_enough(os.fsencode(supplied), variable)


def _key_in_file(path: Path) -> bytes:
    try:
        return _long_enough(path.read_text("utf-8-sig").strip().encode(), str(path))
    except UnicodeDecodeError:
        raise InvalidInputError(f"{path} is not UTF-8 text; `openssl rand -hex 32` makes a key") from None


def _long_enough(key: bytes, source: str) -> bytes:
    if len(key) < SHORTEST_KEY:
        raise InvalidInputError(f"{source} needs a random key of {SHORTEST_KEY} characters or more")
    return key


def is_collection(name: str) -> bool:
    """Return whether a collection of key-value data can have this name, in both a folder and a database."""
    return bool(re.fullmatch("[a-z][a-z0-9_]{0,31}", name)) and name != "owners"


def checked_collection(collection: str) -> str:
    if not is_collection(collection):
        raise InvalidInputError(
            f"{collection!r:.80} cannot name a collection: use up to 32 lower-case letters, digits and '_', "
            "starting with a letter; 'owners' is reserved"
        )
    return collection


class LedgerState(NamedTuple):
    """What a writer has found out about a namespace's newest ledger."""

    name: LedgerName  # Its generation is 0 if the namespace has never had a ledger.
    signed: CheckpointRecord | None = None  # This is its newest checkpoint.
    size: int | None = None  # This is None if the ledger is missing.
    is_sound: bool = True  # This is false if the parts that the store looked at are damaged.
    is_foreign: bool = False  # This is true if it belongs to another store or namespace.
    is_closed: bool = False
    is_abandoned: bool = False  # This is true if damage was seen elsewhere in it.


def reason_for_new_generation(state: LedgerState) -> str | None:
    """Return why this ledger must not be written to any more, or None if it may be."""
    if state.size is None:
        return "missing"
    if not state.is_sound or (state.signed and state.size < state.signed.length):
        return "damaged"
    if state.is_foreign:
        return "foreign"
    if state.is_closed:
        return "rotated"
    return "damaged" if state.is_abandoned else None


def next_opening(state: LedgerState, identity: Identity) -> Row | None:
    """Return the first row of the next generation if one is needed, and otherwise None.

    The row repeats the old ledger's last checkpoint, so that this survives the loss of its own file.
    """
    reason = reason_for_new_generation(state)
    if reason is None:
        return None
    succession = {"previous": state.signed and state.signed.checkpoint, "reason": reason}
    return opening_row(state.name.next(), *identity, succession if state.name.generation else {})


def retired_content(
    snapshot: Opener,
    names: list[LedgerName],
    last: LedgerName,
    sizes: dict[str, int],
    unsure_from: str | None,
) -> tuple[dict[str, int], list[str]]:
    """Return the content that goes when `last` and the generations before it are retired.

    `names` are the namespace's ledgers, and `sizes` has the size of each day's content. The result has the
    days to blank up to some offset, and the days to remove. Everything goes that lies before the first
    envelope of a later generation. From the day `unsure_from`, nothing goes that lies after the last retired
    envelope.
    """
    ends = dict(sizes)
    keep_days_from = clock.now()[:10]
    if unsure_from is not None:
        keep_days_from = min(keep_days_from, unsure_from)
        retired_ends: dict[str, int] = {}
        for place in _places(snapshot, [name for name in names if name <= last]):
            retired_ends[place.day] = max(place.offset + place.length, retired_ends.get(place.day, 0))
        for day in sizes:
            if day >= unsure_from:
                ends[day] = min(ends[day], retired_ends.get(day, 0))
    still_bound = set()
    for place in _places(snapshot, [name for name in names if name > last]):
        still_bound.add(place.day)
        if place.day in ends:
            ends[place.day] = min(ends[place.day], place.offset)
    kept = {day: end for day, end in ends.items() if day in still_bound or day >= keep_days_from}
    return kept, [day for day in ends if day not in kept]


def _places(opener: Opener, names: list[LedgerName]) -> Iterator[Place]:
    """Yield the place of every envelope that these ledgers bind."""
    for name in names:
        with suppress(FileNotFoundError), opener(name) as snapshot:
            yield from filter(None, map(place_of_envelope, ChainWalk(snapshot.chunks, strict=True)))
