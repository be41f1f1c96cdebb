"""Rows that have content, and the envelopes that hold it.

A row holds no content. Arguments and results go into a salted envelope, which is stored apart from the
ledger, and the row binds that envelope by its digest and its place. A row names the people concerned only by
their pseudonyms. `subject` is the first of them, and `subjects` lists all of them if there are several.

This is the only module that knows how an envelope is laid out: `encode_entries` writes envelopes, and
`envelope_header` and `parse_envelope` read them. The module `encryption` has their stored form.
"""

import hmac
import re
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from hashlib import sha256
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import UNSET, Raw, UnsetType

from arcaeon_instrument._internal.ledger.canonical import RAW_BYTES, Row, chain_body, plain_body, storable
from arcaeon_instrument._internal.ledger.chain import seal
from arcaeon_instrument._internal.ledger.encryption import ClearHeader, Encrypter
from arcaeon_instrument._internal.ledger.names import LedgerName

FORMAT = 2
UNKNOWN_TOOL = "<unknown>"  # A row has this in place of a tool's name that only a model gave.

Status = Literal["ok", "error", "cancelled", "paused", "denied", "not_run"]


_OPS_WITH_FLOATS = ("run.end", "run.usage")
_DAY = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")
_is_a_day = lru_cache(maxsize=16)(_DAY.fullmatch)

_encode = msgspec.json.Encoder().encode


class Subject(NamedTuple):
    """A person whom a row concerns."""

    id: str
    keep_id: bool  # If false, the envelope has the pseudonym in place of the id.
    is_pseudonym: bool = False  # If true, `id` is a pseudonym already.


class Entry(msgspec.Struct):
    """A row that is waiting to be written. The writer adds `ts`, `chain`, `artefact` and the pseudonyms."""

    row: Row
    data: bytes | None = None  # This is the envelope's content, as JSON.
    subjects: Sequence[Subject] = ()
    salt: str = ""  # An entry that has `data` needs 128 random bits here, in hex.
    # This is called with the row's line, once that is in the ledger.
    written: Callable[[bytes], object] | None = None
    # This is called with the store's id as the row is written, and returns more fields for the row.
    late: Callable[[str], Row] | None = None
    # A call that may get a subject later has a data key of its own, which that person's erasure can destroy.
    has_own_key: bool = False
    # The writer sets this, and skips an entry that has it. It may be set after an append has raised.
    is_stored: bool = False


class Place(NamedTuple):
    """Where a row says that its envelope is, and the digest that the envelope must have."""

    day: str
    offset: int
    length: int
    digest: str


class _EnvelopeToWrite(msgspec.Struct):
    """An envelope is compact JSON with these keys, in this order. `_HEADER` matches all but the last."""

    salt: str
    call: str | None
    subject: str | None
    subjects: list[str] | UnsetType  # This is left out unless there are several.
    kind: str
    data: Raw


_STRING = rb'"(?:[^"\\]|\\.)*+"'
_HEADER = re.compile(
    rb'\{"salt":"[0-9a-f]*",'
    rb'"call":(?:"(?P<call>[0-9a-f]*)"|null),'
    rb'"subject":(?:(?P<subject>%b)|null),'
    rb'(?:"subjects":\[(?P<subjects>%b(?:,%b)*+)\],)?'
    rb'"kind":"(?P<kind>[\w.]*)"' % (_STRING, _STRING, _STRING)
)


class EnvelopeHeader(NamedTuple):
    """What an envelope says about its call, apart from the content."""

    call: str | None
    subjects: list[str]  # Each is a person's id, or the pseudonym if the id was not kept.
    kind: str  # This is the `op` of the envelope's row.


class Envelope(msgspec.Struct):
    """An envelope's content, and the people whom it concerns."""

    subject: str | None = None
    subjects: list[str] = []
    data: dict[str, Any] = {}

    def __post_init__(self) -> None:
        if self.subject and not self.subjects:
            self.subjects = [self.subject]


_decode_envelope = msgspec.json.Decoder(Envelope).decode


def encode_entries(
    entries: Sequence[Entry],
    *,
    chain: str,
    ts: str,
    offset: int,
    subject_key: bytes | None,
    store: str,
    encrypter: Encrypter | None = None,
) -> tuple[bytes, bytes, str]:
    """Return the rows, their envelopes as they are to be stored, and the new chain value.

    The rows link from `chain`, and say that the envelopes start at `offset` in the content of the day of
    `ts`.
    """
    lines: list[bytes] = []
    envelopes: list[bytes] = []
    for entry in entries:
        body, stored = encode_entry(entry, ts, offset, subject_key, store, encrypter)
        if stored is not None:
            envelopes += (stored, b"\n")
            offset += len(stored) + 1
        line, chain = seal(chain, body)
        lines.append(line)
    return b"".join(lines), b"".join(envelopes), chain


def encode_entry(
    entry: Entry, ts: str, offset: int, subject_key: bytes | None, store: str, encrypter: Encrypter | None
) -> tuple[bytes, bytes | None]:
    """Return a row's body, and the line that stores its envelope, if it has one.

    The row binds the digest of the envelope itself, but the length of the line, which may be encrypted.
    """
    row = {**entry.row, "ts": ts}
    if entry.late:
        row.update(entry.late(store))
    op, call = row["op"], row.get("call")
    encode = chain_body if op in _OPS_WITH_FLOATS else plain_body
    pseudonyms, named = _add_pseudonyms(row, entry.subjects, subject_key) if entry.subjects else ([], [])
    if entry.data is None:
        return encode(row), None
    first = named[0] if named else None
    several = named if len(named) > 1 else UNSET
    stored = _encode(_EnvelopeToWrite(entry.salt, call, first, several, op, Raw(entry.data)))
    digest = sha256(stored).hexdigest()
    if encrypter:
        # The reason for an erasure has to outlive its subject's keys. A hold has the id, so it must not.
        if call is None and op != "hold":
            pseudonyms, named = [], []
        header = ClearHeader("", digest, call, None if named and not pseudonyms else pseudonyms, op)
        users = pseudonyms or named or ([f"call {call}"] if entry.has_own_key else [])
        stored = encrypter.encrypt(stored, header, ts[:10], frozenset(users))
    return _binding(ts, digest, len(stored), offset).encode() + encode(row)[1:], stored


def _add_pseudonyms(
    row: Row, subjects: Sequence[Subject], subject_key: bytes | None
) -> tuple[list[str], list[str]]:
    """Name the subjects in the row. Return their pseudonyms, and the names that its envelope gives them."""
    in_row, in_envelope = [], []
    for name, keep_id, is_pseudonym in subjects:
        alias = name if is_pseudonym else pseudonym(subject_key, name) if subject_key else None
        if alias:
            in_row.append(alias)
        if kept := name if keep_id else alias:
            in_envelope.append(kept)
    if in_row:
        row["subject"] = in_row[0]
    if len(in_row) > 1:
        row["subjects"] = in_row
    return in_row, in_envelope


def pseudonyms_of(row: Row) -> list[str]:
    """Return the pseudonyms that a row names. Anyone may have written the row, so their type is checked."""
    several = row.get("subjects")
    named = [row.get("subject"), *several] if type(several) is list else [row.get("subject")]
    return list(dict.fromkeys(each for each in named if each and type(each) is str))


def by_pseudonym(pseudonyms: Iterable[str]) -> list[Subject]:
    """Return the subjects for an entry whose people are known only by these pseudonyms."""
    return [Subject(each, keep_id=False, is_pseudonym=True) for each in pseudonyms]


def _binding(ts: str, digest: str, length: int, offset: int) -> str:
    """Return a row's body up to its second key. The first key in sorted order is `artefact`.

    The text is spelled out for speed, because every call needs it twice.
    """
    return (
        f'{{"artefact": {{"bound_at": "{ts}", "digest": "{RAW_BYTES}:{digest}", "recipe": "{RAW_BYTES}", '
        f'"source_meta": {{"content_length": {length}, "day": "{ts[:10]}", "kind": "envelope", '
        f'"offset": {offset}}}, "subject": {{"digest": {{"sha256": "{digest}"}}, "name": null}}}}, '
    )


def tell_written(entries: Sequence[Entry], rows: bytes) -> None:
    """Call each entry's `written` callback with its line."""
    for entry, line in zip(entries, rows.split(b"\n"), strict=False):
        if entry.written:
            entry.written(line)


def opening_row(name: LedgerName, store: str, subject_key: str | None, succession: Row) -> Row:
    """Return a ledger's first row. From generation 2, `succession` has `previous` and `reason`."""
    where = {"store": store, "namespace": name.namespace, "generation": name.generation}
    return {"op": "ledger.open", "format": FORMAT, **where, "subject_key": subject_key, **succession}


def erased_by(row: Row) -> list[str]:
    """Return the digests and the days that a row says were erased. A day must have been over by then."""
    if row.get("op") != "erased":
        return []
    digests, days = row.get("digests"), row.get("days")
    erased = list(map(str, digests)) if type(digests) is list else []
    if type(days) is list:
        today = str(row.get("ts"))[:10]
        erased += [day for day in map(str, days) if day < today]
    return erased


def keys_destroyed_by(row: Row) -> list[str]:
    """Return the ids of the data keys that a row says were destroyed."""
    keys = row.get("keys")
    return list(map(str, keys)) if row.get("op") == "erased" and type(keys) is list else []


def place_of_envelope(row: Row) -> Place | None:
    """Return where a row's envelope is, or None if the row binds none.

    Anyone may have written the row, so its fields are checked before they can become a path or an offset.
    """
    try:
        bound = row["artefact"]
        where = bound["source_meta"]
        day, offset, length, digest = where["day"], where["offset"], where["content_length"], bound["digest"]
        well_formed = (
            where["kind"] == "envelope"
            and _is_a_day(day)
            and type(offset) is type(length) is int
            and offset >= 0
            and length >= 0
            and type(digest) is str
        )
    except (KeyError, TypeError):
        return None
    return Place(day, offset, length, digest) if well_formed else None


def envelope_header(line: bytes) -> EnvelopeHeader | None:
    """Return the header of a plain envelope, or None if the line does not start as one does.

    The content is not parsed, so this is quick, and it also works on an envelope whose end is torn.
    """
    found = _HEADER.match(line)
    if found is None:
        return None
    try:
        subjects = msgspec.json.decode(b"[%b]" % (found["subjects"] or found["subject"] or b""))
    except (ValueError, msgspec.MsgspecError):
        return None
    call = found["call"].decode() if found["call"] else None
    return EnvelopeHeader(call, subjects, found["kind"].decode())


def subject_in_envelope(subject: str) -> bytes:
    """Return how an envelope spells a subject or a pseudonym, in quotes, for a search in torn pieces."""
    return _encode(storable(subject))


def parse_envelope(envelope: bytes) -> Envelope | None:
    """Return an envelope's content, or None if these bytes are not an envelope."""
    try:
        return _decode_envelope(envelope)
    except (ValueError, RecursionError, msgspec.MsgspecError):
        return None


@lru_cache(maxsize=1024)
def pseudonym(subject_key: bytes, subject: str) -> str:
    """Return the name by which rows refer to a person."""
    return opened(opening(subject_key, subject), subject)


def opening(subject_key: bytes, subject: str) -> bytes:
    """Return a secret that lets its holder find one person's rows, given their id, and nobody else's."""
    return hmac.digest(subject_key, _encoded(subject), "sha256")


def opened(subject_opening: bytes, subject: str) -> str:
    """Return the pseudonym that an opening and an id lead to."""
    return sha256(subject_opening + _encoded(subject)).hexdigest()


def key_fingerprint(subject_key: bytes) -> str:
    """Return a value that identifies a subject key without revealing it."""
    return sha256(b"arcaeon subject key\n" + subject_key).hexdigest()[:32]


def _encoded(subject: str) -> bytes:
    return subject.encode("utf-8", "surrogatepass")


def authority(
    principal: str,
    *,
    capability_version: str | None = None,
    tool_schema: Any = None,
    time_source: str = "local",
) -> Row:
    """Return the block for `Ledger.append` that says who acted, and with which permissions and tool.

    The block is a claim in the row. It is not a signature.
    """
    hashed = None if tool_schema is None else schema_hash(tool_schema)
    return authority_block(principal, capability_version, hashed, time_source)


def authority_block(
    principal: str, capability_version: str | None, tool_schema_hash: str | None, time_source: str
) -> Row:
    """Return an authority block, from a tool schema that has been hashed already."""
    block = {"principal": principal, "time_source": time_source}
    if capability_version is not None:
        block["capability_version"] = capability_version
    if tool_schema_hash is not None:
        block["tool_schema_hash"] = tool_schema_hash
    return block


def schema_hash(schema: Any) -> str:
    return sha256(chain_body(schema)).hexdigest()[:16]
