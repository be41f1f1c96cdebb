"""Adding to an archive what is new in a store.

The archive itself says how far it has got, so there is no local position that a crash could spoil. Nothing
that is uploaded can be taken back. So only signed rows go, only after their chain has been checked, and
content goes only in encrypted form.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from hashlib import sha256
from itertools import chain

from arcaeon_instrument._internal.archive import segments
from arcaeon_instrument._internal.archive.segments import CHECKPOINT, ENVELOPE, ROW, Position, SealFile
from arcaeon_instrument._internal.ledger.canonical import Row, digest_bytes
from arcaeon_instrument._internal.ledger.chain import ChainWalk
from arcaeon_instrument._internal.ledger.encryption import (
    ClearHeader,
    ContentKey,
    DataKey,
    Encrypter,
    WrappedKey,
    new_data_key,
)
from arcaeon_instrument._internal.ledger.entries import (
    Place,
    envelope_header,
    place_of_envelope,
    pseudonym,
    pseudonyms_of,
)
from arcaeon_instrument._internal.ledger.lines import (
    CheckpointRecord,
    Unterminated,
    parse_record,
    row_in,
    split_lines,
)
from arcaeon_instrument._internal.ledger.names import LedgerName
from arcaeon_instrument._internal.proof.day_files import INDEX, days_on
from arcaeon_instrument._internal.proof.notes import Checkpoint, Note, Origin
from arcaeon_instrument._internal.proof.signing import newest_record
from arcaeon_instrument._internal.proof.witnesses import Ahead, Offer
from arcaeon_instrument._internal.proof.witnesses.bucket import BucketWitness
from arcaeon_instrument._internal.reading import follows_damage, is_line_for, unfinished_erasures
from arcaeon_instrument._internal.store.bucket import Bucket
from arcaeon_instrument._internal.store.keyring import key_to_wrap_to
from arcaeon_instrument._internal.store.protocol import Content, Snapshot, Store
from arcaeon_instrument.errors import ArcaeonError, DamagedLedgerError, InvalidInputError

_MOST_ATTEMPTS_WITHOUT_PROGRESS = 3
_WHAT_TO_DO = (
    "run `verify --witness` with the archive's URL, and archive to a new prefix if the store is sound"
)


@dataclass
class Uploaded:
    """What one pass added to the archive, or with `dry_run` would have added."""

    rows: int = 0
    envelopes: int = 0
    envelopes_gone: int = 0  # These were not in the store, usually because they have been erased.
    objects: int = 0
    bytes: int = 0
    failures: dict[LedgerName, str] = field(default_factory=dict)
    # An ended generation cannot be repaired, so its damage must not make every later pass fail.
    damaged: dict[LedgerName, str] = field(default_factory=dict)


class Archiver:
    """Copies one store to one bucket. It remembers what it has seen there, so an idle pass sends nothing."""

    def __init__(self, store: Store, bucket: Bucket, *, dry_run: bool = False) -> None:
        self._store, self._bucket, self._dry_run = store, bucket, dry_run
        self._witness = BucketWitness(bucket)
        self._finished: dict[LedgerName, int] = {}  # This has the checkpoints' size, once all are there.
        self._seal_files: set[SealFile] | None = None
        self._is_noted = dry_run
        self._uploaded = Uploaded()

    def archive(self) -> Uploaded:
        """Copy what is new. Raise if the bucket fails. A fault in one ledger stops no other."""
        store = self._store
        self._uploaded = Uploaded()
        self._bucket.new_lock()
        store_id = store.identity().store
        # A seal covers rows, and a row records each seal. So both have to be from the same moment.
        sealed = None
        while sealed != (sealed := days_on(store.key_values("days"))):
            for name in store.ledgers():
                self._attempt(Origin(store_id, name))
        self._archive_seals(store_id, sealed)
        self._note_archive()
        return self._uploaded

    def _attempt(self, origin: Origin) -> None:
        store, name, uploaded = self._store, origin.ledger, self._uploaded
        try:
            self._archive_ledger(origin)
        except (DamagedLedgerError, FileNotFoundError, ValueError) as error:
            if isinstance(error, FileNotFoundError) and newest_record(store, name) is None:
                return  # It has been retired, or is still unsigned.
            (uploaded.damaged if follows_damage(store, name.next()) else uploaded.failures)[name] = str(error)

    def _archive_ledger(self, origin: Origin) -> None:
        name = origin.ledger
        with self._store.checkpoints(name) as checkpoints:
            size = checkpoints.size
        if self._finished.get(name) == size:
            return
        furthest, attempts = -1, 0
        while attempts < _MOST_ATTEMPTS_WITHOUT_PROGRESS:
            # The archive is read before the store, so that the store can only be ahead of it.
            number, position = self._end_of_archive(origin)
            if self._continue_from(origin, number, position):
                self._finished[name] = size
                return
            attempts = attempts + 1 if number <= furthest else 0
            furthest = max(furthest, number)
        raise DamagedLedgerError(f"the archive has more rows of {name} than the store; {_WHAT_TO_DO}")

    def _end_of_archive(self, origin: Origin) -> tuple[int, Position]:
        """Return the number of the next segment, and where it has to start."""
        for stored in self._bucket.objects(segments.segments_folder(origin), first_page=4):
            if stored.versions and (parsed := segments.parse_segment_name(stored.name)):
                position = Position.in_metadata(self._bucket.metadata(stored.name, stored.versions[0]))
                if position is None:
                    raise DamagedLedgerError(f"{stored.name} was not written by an archiver; {_WHAT_TO_DO}")
                return parsed[1] + 1, position
        return 0, Position()

    def _continue_from(self, origin: Origin, number: int, position: Position) -> bool:
        """Return False if somebody else has added to the archive in the meantime."""
        store, name = self._store, origin.ledger
        signed = newest_record(store, name)
        if signed is None:
            return True
        offer = Offer(store, name, Note.parse(signed.checkpoint), signed.vkey)
        if offer.checkpoint.origin != str(origin):
            raise DamagedLedgerError(f"{name} is signed as a ledger of another store")
        # 1. Make sure that the signed rows extend those that the bucket has seen.
        try:
            witnessing = self._witness.name_for(offer)
        except Ahead:
            return False
        length = offer.with_tree(lambda tree: tree.length)
        if length < position.length:
            return False
        # 2. Store the segments.
        with store.checkpoints(name) as checkpoints, store.snapshot(name) as rows:
            if position.length and _chain_at(rows, position.length) != position.chain:
                raise DamagedLedgerError(
                    f"the archive has other rows of {name} than the store; {_WHAT_TO_DO}"
                )
            with store.content(name.namespace) as content:
                if content is None:
                    raise InvalidInputError("this user may not read the content, so it cannot archive it")
                builder = _SegmentBuilder(store, name, content, position, dry_run=self._dry_run)
                for segment in builder.segments(rows, length, checkpoints):
                    if not self._add_segment(segments.segment_name(origin, number), segment):
                        return False
                    number += 1
        # 3. Add the checkpoint to what the bucket has witnessed.
        if witnessing:
            self._add(witnessing, signed.checkpoint.encode())
        return True

    def _add_segment(self, name: str, segment: "_Segment") -> bool:
        is_added = self._add(name, segments.pack(segment.lines), segment.end.as_metadata())
        if is_added:
            self._uploaded.rows += segment.rows
            self._uploaded.envelopes += segment.envelopes
            self._uploaded.envelopes_gone += segment.envelopes_gone
        return is_added

    def _archive_seals(self, store_id: str, dates: list[str]) -> None:
        if self._seal_files is None:
            listed = self._bucket.objects(segments.seals_folder(store_id))
            self._seal_files = set(
                filter(None, (SealFile.parse(each.name) for each in listed if each.versions))
            )
        held = {(file.collection, file.name) for file in self._seal_files}
        # A day's openings go before its file, in the order in which a sealer writes them.
        fixed = [(collection, f"{date}.json") for date in dates for collection in ("openings", "days")]
        changing = [("days", f"{date}.{kind}") for date in dates for kind in ("ots", "tsr")]
        present = set(self._store.key_values("days").names())
        due = [each for each in fixed if each not in held]
        due += [each for each in (*changing, ("days", INDEX)) if each[1] in present]
        for collection, name in due:
            if data := self._store.key_values(collection).read(name):
                file = SealFile(collection, name, sha256(data).hexdigest())
                if file not in self._seal_files:
                    self._add(file.name_in(store_id), data)
                    self._seal_files.add(file)

    def _add(self, name: str, data: bytes, metadata: dict[str, str] | None = None) -> bool:
        is_added = self._dry_run or self._bucket.add(name, data, metadata)
        if is_added:
            self._uploaded.objects += 1
            self._uploaded.bytes += len(data)
        return is_added

    def _note_archive(self) -> None:
        """Tell `retire` about this archive. If the store is read-only here, it has to be told by hand."""
        if not self._is_noted:
            url = self._bucket.url.encode()
            name = sha256(url).hexdigest()[:32]
            with suppress(ArcaeonError, OSError):
                notes = self._store.key_values(segments.ARCHIVES)
                if notes.read(name) != url:
                    notes.write(name, url)
            self._is_noted = True


def _chain_at(rows: Snapshot, length: int) -> object:
    """Return the chain value of the row that ends at this offset, or None if no row ends there."""
    window = 4096
    while True:
        start = max(0, length - window)
        data = b"".join(rows.chunks(start, length))
        _, separator, line = data.removesuffix(b"\n").rpartition(b"\n")
        if separator or not start:
            return (row_in(line) or {}).get("chain") if data.endswith(b"\n") else None
        window *= 16


@dataclass
class _Segment:
    lines: list[bytes] = field(default_factory=list)
    size: int = 0
    rows: int = 0
    envelopes: int = 0
    envelopes_gone: int = 0
    end: Position = field(default_factory=Position)

    def add(self, kind: bytes, line: bytes) -> None:
        self.lines.append(kind + line)
        self.size += len(kind) + len(line) + 1


class _SegmentBuilder:
    """Cuts one ledger into segments, from some position on."""

    def __init__(
        self, store: Store, name: LedgerName, content: Content, start: Position, *, dry_run: bool
    ) -> None:
        self._name, self._content = name, content
        self._encrypter = _LateEncrypter(store, name.namespace, dry_run=dry_run)
        self._walk = ChainWalk(tuple, strict=True)
        self._walk.line, self._walk.chain = start.rows, start.chain
        self._length, self._checkpoints_length = start.length, start.checkpoints
        self._segment = _Segment()

    def segments(self, rows: Snapshot, length: int, checkpoints: Snapshot) -> Iterator[_Segment]:
        """Yield the rows up to `length`. Each checkpoint follows the rows that it covers."""
        lines = chain.from_iterable(split_lines(rows.chunks(self._length, length)))
        for line, record, end in _records_from(checkpoints, self._checkpoints_length):
            covered = Checkpoint.in_note(record.checkpoint).size
            if covered > self._walk.line and self._length == length:
                break  # It was signed after this pass began.
            while self._walk.line < covered and (row_line := next(lines, None)) is not None:
                self._add_row(row_line)
                yield from self._finish(if_over=segments.FULL_SEGMENT_BYTES)
            if self._walk.line < covered:
                break
            self._segment.add(CHECKPOINT, line)
            self._checkpoints_length = end
            yield from self._finish(if_over=segments.FULL_SEGMENT_BYTES)
        if self._length != length:
            raise DamagedLedgerError(f"the checkpoints of {self._name} are not those archived; {_WHAT_TO_DO}")
        yield from self._finish(if_over=0)

    def _add_row(self, line: bytes) -> None:
        walk, segment = self._walk, self._segment
        rows = list(walk.over([line]))
        if walk.last_break or not rows:
            raise DamagedLedgerError(f"{self._name} is broken at {walk.first_break or 'a blank line'}")
        self._length += len(line) + 1
        segment.add(ROW, line)
        segment.rows += 1
        if place := place_of_envelope(rows[0]):
            if encrypted := self._encrypted(rows[0], place):
                segment.add(ENVELOPE, encrypted)
                segment.envelopes += 1
            else:
                segment.envelopes_gone += 1

    def _encrypted(self, row: Row, place: Place) -> bytes | None:
        """Return a row's envelope in encrypted form, or None if its place holds anything else."""
        stored = self._content.read(place)
        if not stored or b"\n" in stored:
            return None
        if is_line_for(place, stored):
            return stored
        return self._encrypter.encrypt(row, place, stored) if digest_bytes(stored) == place.digest else None

    def _finish(self, *, if_over: int) -> Iterator[_Segment]:
        if self._segment.size > if_over:
            segment, self._segment = self._segment, _Segment()
            segment.end = Position(self._walk.line, self._length, self._checkpoints_length, self._walk.chain)
            if erased := self._encrypter.store_keys():
                segment.lines = [line for line in segment.lines if line.removeprefix(ENVELOPE) not in erased]
                segment.envelopes -= len(erased)
                segment.envelopes_gone += len(erased)
            yield segment


def _records_from(checkpoints: Snapshot, offset: int) -> Iterator[tuple[bytes, CheckpointRecord, int]]:
    """Yield each whole line from this offset on, with its record and the offset at which it ends."""
    for line in chain.from_iterable(split_lines(checkpoints.chunks(offset))):
        offset += len(line) + 1
        if not isinstance(line, Unterminated) and (record := parse_record(line)):
            yield line, record, offset


class _LateEncrypter:
    """Encrypts envelopes that were stored in the clear, as in format 1.

    The data keys go into the store's keyring like any others, so that an erasure destroys them too.
    """

    def __init__(self, store: Store, namespace: str, *, dry_run: bool) -> None:
        self._store, self._namespace, self._dry_run = store, namespace, dry_run
        self._encrypter = Encrypter(self._new_key)
        self._unstored: dict[str, list[WrappedKey]] = defaultdict(list)
        self._lines: dict[Place, bytes] = {}  # These were encrypted under the keys that are not stored yet.
        self._public_key: str | None = None

    def encrypt(self, row: Row, place: Place, envelope: bytes) -> bytes:
        plain = envelope_header(envelope)
        call, named = (plain.call, plain.subjects) if plain else (None, [])
        # The reason for an erasure has no call, and has to outlive its subject's keys.
        subjects = pseudonyms_of(row) if call else []
        if call and named and not subjects:
            subjects = self._pseudonyms(named)
        header = ClearHeader("", sha256(envelope).hexdigest(), call, subjects, str(row.get("op")))
        line = self._lines[place] = self._encrypter.encrypt(envelope, header, place.day, frozenset(subjects))
        return line

    def store_keys(self) -> set[bytes]:
        """Make the new keys durable. Later envelopes get others, since an erasure may destroy these.

        Return the lines that must not be uploaded. They were erased before their keys could be found.
        """
        erased = set[bytes]()
        if self._unstored and not self._dry_run:
            with self._store.sealing():  # Any erasure that begins after this block finds the keys.
                erased = {self._lines[place] for place in self._erased_meanwhile()}
                for day, keys in self._unstored.items():
                    self._store.keyring().add(self._namespace, day, keys)
        self._unstored.clear()
        self._lines.clear()
        self._encrypter.forget()
        self._public_key = None
        return erased

    def _erased_meanwhile(self) -> Iterator[Place]:
        plans = [plan for _, plan in unfinished_erasures(self._store) if plan.namespace == self._namespace]
        days = {day for plan in plans for day in plan.days}
        digests = {place.digest for plan in plans for place in plan.places}
        with self._store.content(self._namespace) as content:  # The builder's own reader may have old bytes.
            for place in self._lines:
                is_there = content and digest_bytes(content.read(place) or b"") == place.digest
                if not is_there or place.day in days or place.digest in digests:
                    yield place

    def _pseudonyms(self, subjects: list[str]) -> list[str]:
        """Return the pseudonyms for a call whose writer had no subject key."""
        key = self._store.subject_key()
        if key is None:
            raise InvalidInputError(
                "some of its calls name their subjects only in their content; set ARCAEON_SUBJECT_KEY, so "
                "that an erasure can find their keys"
            )
        return [pseudonym(key, subject) for subject in subjects]

    def _new_key(self, day: str, subjects: list[str] | None) -> DataKey:
        self._public_key = self._public_key or self._find_public_key()
        key = new_data_key(self._public_key, subjects)
        self._unstored[day].append(key.stored)
        return key

    def _find_public_key(self) -> str:
        store = self._store
        if store.makes_keys and not store.keyring().public_keys():
            if self._dry_run:
                return ContentKey().public
            with closing(store.writer(self._namespace)) as writer:
                writer.settle()  # A folder gets its content key when a writer first opens it.
        if public_key := key_to_wrap_to(store.keyring().public_keys(), store.location):
            return public_key
        raise InvalidInputError(
            "its content is not encrypted, and the store has no key to encrypt it to; run `content-key new`"
        )
