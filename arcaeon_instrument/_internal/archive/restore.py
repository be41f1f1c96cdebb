"""Rebuilding a store from an archive. The steps come in this order:

1. Choose the store, and download its ledgers.
2. Decide where each ledger ends: at its last checkpoint, or at the first one after `until`.
3. Collect the `erased` rows. Those after `until` count too.
4. Fill the new store with the rows, the seals, and the content and the data keys that were not erased.

This does not judge the result. `verify` does that, as for any other store.
"""

import tempfile
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import sha256
from itertools import chain, groupby, islice
from pathlib import Path
from typing import NamedTuple

import msgspec

from arcaeon_instrument._internal.archive import segments
from arcaeon_instrument._internal.archive.download import ArchivedEnvelope, Generation
from arcaeon_instrument._internal.archive.segments import SealFile
from arcaeon_instrument._internal.ledger.canonical import digest_bytes
from arcaeon_instrument._internal.ledger.encryption import KEY_ID, decrypt
from arcaeon_instrument._internal.ledger.entries import erased_by, keys_destroyed_by
from arcaeon_instrument._internal.ledger.lines import records_in, row_in, split_lines
from arcaeon_instrument._internal.ledger.names import LedgerName, any_matches
from arcaeon_instrument._internal.proof.day_files import INDEX, Day, Index, Opening, ledgers_root
from arcaeon_instrument._internal.proof.notes import LOG, BadNote, Checkpoint, Key, Note, Origin
from arcaeon_instrument._internal.proof.trust import TrustFile
from arcaeon_instrument._internal.store.bucket import Bucket, Disturbances, StoredObject
from arcaeon_instrument._internal.store.keyring import Ciphers
from arcaeon_instrument._internal.store.opening import keyring_of, values_in
from arcaeon_instrument._internal.store.protocol import Copy, Identity, KeyringCopy, Store, StoredLine
from arcaeon_instrument._internal.store.rules import RESTORED, WITHOUT_KEYRING
from arcaeon_instrument.errors import InvalidInputError

_LARGEST_SEAL_FILE = 1 << 30


@dataclass
class Wanted:
    """Says what to restore. The times are spelled as in rows."""

    namespaces: Sequence[str] = ()
    since: str | None = None
    until: str | None = None
    store_id: str | None = None
    trust: TrustFile | None = None  # If it lists keys, only rows that they have signed are used.


@dataclass
class Restored:
    rows: dict[LedgerName, int] = field(default_factory=dict)
    envelopes: int = 0
    erased: int = 0
    until: str | None = None  # This is later than the wanted time if an erasure had to be included.
    disturbances: list[str] = field(default_factory=list)  # These did no harm.
    left_out: list[str] = field(default_factory=list)  # These are sentences about what was not restored.


def restore(bucket: Bucket, target: Store, wanted: Wanted, keys: Store | None, scratch: Path) -> Restored:
    """Fill `target`. `keys` has the keyring, and downloads are kept under `scratch` for the time being."""
    with tempfile.TemporaryDirectory(dir=scratch, prefix=".arcaeon-restore-") as folder:
        return _Restoration(bucket, wanted, keys, Path(folder)).into(target)


class _Erasure(NamedTuple):
    generation: int
    row_number: int
    ts: str


class _Ledger:
    """A downloaded generation, with the sizes at which it is signed and the size that is to be restored."""

    def __init__(self, generation: Generation, trust: TrustFile | None) -> None:
        self.generation, self.name = generation, generation.origin.ledger
        self._trusted = trust.logs.get(str(generation.origin), ()) if trust and trust.logs else None
        self.signed_sizes = sorted({size for size, is_trusted, _ in self._checkpoints() if is_trusted})
        self.size = self.signed = max(self.signed_sizes, default=0)
        # Without a trust file, nobody has said whose erasures count, so every one is honoured.
        self._last_erasing_row = generation.row_count if self._trusted is None else self.signed

    def erasures(self) -> Iterator[tuple[str, _Erasure]]:
        """Yield each digest, day and data key that an `erased` row names."""
        for number, row in self.generation.erasures:
            if number <= self._last_erasing_row:
                erasure = _Erasure(self.name.generation, number, str(row.get("ts")))
                yield from ((name, erasure) for name in (*erased_by(row), *keys_destroyed_by(row)))

    def size_at(self, until: str) -> int:
        """Return the size of the first checkpoint that covers every row up to that time."""
        times = (str((row_in(line) or {}).get("ts")) for line in self._lines(self.signed))
        needed = max((number for number, ts in enumerate(times, 1) if ts <= until), default=1)
        return self.signed_sizes[bisect_left(self.signed_sizes, needed)]

    def rows(self) -> Iterator[bytes]:
        return (line + b"\n" for line in self._lines(self.size))

    def checkpoints(self) -> Iterator[bytes]:
        """Yield the records that cover the restored rows. After the last, only trusted keys may add more."""
        is_covered = False
        for size, is_trusted, line in self._checkpoints():
            if size <= self.size and (is_trusted or not is_covered):
                is_covered |= is_trusted and size == self.size
                yield line

    def envelopes(self) -> Iterator[ArchivedEnvelope]:
        return (each for each in self.generation.envelopes() if each.row_number <= self.size)

    def _lines(self, count: int) -> Iterator[bytes]:
        with self.generation.rows() as rows:
            yield from islice(chain.from_iterable(split_lines(rows.chunks())), count)

    def _checkpoints(self) -> Iterator[tuple[int, bool, bytes]]:
        """Yield the size and the line of each well-signed checkpoint, and whether its key is acceptable."""
        with self.generation.checkpoints() as snapshot:
            for record in records_in(chain.from_iterable(split_lines(snapshot.chunks()))):
                with suppress(BadNote):
                    note, key = Note.parse(record.checkpoint), Key.parse(record.vkey)
                    origin, size, _ = Checkpoint.in_note(note)
                    is_of_ledger = origin == key.name == str(self.generation.origin) and key.kind == LOG
                    if is_of_ledger and 0 < size <= self.generation.row_count and key.signature_on(note):
                        yield size, self._trusted is None or key in self._trusted, record.line()


class _Namespace:
    """The downloaded generations of one namespace, oldest first, and what they say has been erased."""

    def __init__(self, name: str, ledgers: list[_Ledger]) -> None:
        self.name, self._all = name, ledgers
        self.erased = dict(chain.from_iterable(ledger.erasures() for ledger in ledgers))

    @property
    def ledgers(self) -> list[_Ledger]:
        return [ledger for ledger in self._all if ledger.size]

    def end_at(self, until: str) -> None:
        """A generation that is restored to its end needs the start of the next, or it would look cut."""
        signed = [ledger for ledger in self._all if ledger.signed]
        goes_on = bool(signed) and str(signed[0].generation.opening.get("ts")) <= until
        for ledger in signed:
            ledger.size = ledger.size_at(until) if goes_on else 0
            goes_on = ledger.size == ledger.signed

    def erasure_of(self, ledger: _Ledger, envelope: ArchivedEnvelope) -> _Erasure | None:
        """Return the erasure that names the envelope itself, or its day."""
        of_day = self.erased.get(envelope.place.day)
        # A host whose clock is slow may have continued a day after it was erased.
        if of_day and of_day[:2] > (ledger.name.generation, envelope.row_number):
            return of_day
        return self.erased.get(envelope.place.digest)

    def erasure_of_key(self, envelope: ArchivedEnvelope) -> _Erasure | None:
        return self.erased.get(envelope.line[KEY_ID].decode(errors="replace"))

    def times_of_erasures(self) -> Iterator[str]:
        """Yield when each restored row's content was erased, if it was."""
        for ledger in self.ledgers if self.erased else ():
            for envelope in ledger.envelopes():
                if erasure := self.erasure_of(ledger, envelope) or self.erasure_of_key(envelope):
                    yield erasure.ts


class _Restoration:
    def __init__(self, bucket: Bucket, wanted: Wanted, keys: Store | None, folder: Path) -> None:
        self._bucket, self._wanted, self._keys, self._folder = bucket, wanted, keys, folder
        self._disturbances = Disturbances()
        self._restored = Restored(until=wanted.until)
        self._keys_in_use: set[str] = set()
        self._first_wanted: list[LedgerName] = []  # The generations before these had ended by `since`.
        self._not_decrypted = 0

    def into(self, target: Store) -> Restored:
        restored = self._restored
        store_id = self._choose_store()
        namespaces = list(self._download(store_id))
        if restored.until:
            restored.until = _end_together(namespaces, restored.until)
        ledgers = [ledger for namespace in namespaces for ledger in namespace.ledgers]
        if not ledgers:
            raise InvalidInputError(f"{self._bucket.url} has no signed rows of those namespaces and times")
        restored.rows = {ledger.name: ledger.size for ledger in ledgers}
        fingerprints = (ledger.generation.opening.get("subject_key") for ledger in ledgers)
        target.fill_from(
            Copy(
                Identity(store_id, next((each for each in fingerprints if type(each) is str), None)),
                list(restored.rows),
                chain(self._key_values(store_id), self._pauses()),
                ((ledger.name, ledger.checkpoints()) for ledger in ledgers),
                ((ledger.name, ledger.rows()) for ledger in ledgers),
                chain.from_iterable(map(self._content, namespaces)),
                self._keyring(),
            )
        )
        if self._not_decrypted:
            restored.left_out.append(
                f"Envelopes of format 1 that could not be decrypted: {self._not_decrypted:,}. They can be "
                "restored only with the keyring and the content key."
            )
        restored.disturbances = [f"{self._bucket.url} {each}." for each in self._disturbances.phrases()]
        return restored

    # Rows

    def _choose_store(self) -> str:
        """Return the id that was asked for, or else that of the store which was archived first."""
        bucket, wanted = self._bucket, self._wanted.store_id
        ids = [each for each in bucket.folders(segments.STORES) if Origin.parse(f"arcaeon/{each}/any/1")]
        if not ids or (wanted and wanted not in ids):
            raise InvalidInputError(f"{bucket.url} has no archive{' of that store' if ids else ''}")
        if wanted or len(ids) == 1:
            return wanted or ids[0]
        first = min(ids, key=self._first_stored_at)
        self._restored.left_out += (
            f"The archive also has a later store, {each}. To restore that one, give --store-id."
            for each in ids
            if each != first
        )
        return first

    def _first_stored_at(self, store_id: str) -> float:
        listed = self._bucket.objects(segments.ledgers_folder(store_id))
        return min((version.stored_at for each in listed for version in each.versions), default=float("inf"))

    def _download(self, store_id: str) -> Iterator[_Namespace]:
        patterns = self._wanted.namespaces or ["*"]
        listed: dict[LedgerName, list[StoredObject]] = defaultdict(list)
        for stored in self._bucket.objects(segments.ledgers_folder(store_id)):
            parsed = segments.parse_segment_name(stored.name)
            if parsed is None:
                self._disturbances.add("no part of an archive", stored.name)
            elif any_matches(patterns, parsed[0].namespace):
                listed[parsed[0]].append(stored)
        for pattern in patterns:
            if not any(any_matches([pattern], name.namespace) for name in listed):
                raise InvalidInputError(f"{self._bucket.url} has no namespace {pattern!r}")
        for namespace, names in groupby(sorted(listed), lambda name: name.namespace):
            ledgers: list[_Ledger] = []
            for name in sorted(names, reverse=True):
                ledger = self._download_ledger(Origin(store_id, name), listed[name])
                ledgers.insert(0, ledger)
                since = self._wanted.since
                if since and ledger.signed and str(ledger.generation.opening.get("ts")) <= since:
                    self._first_wanted.append(name)
                    break
            yield _Namespace(namespace, ledgers)

    def _download_ledger(self, origin: Origin, listed: list[StoredObject]) -> _Ledger:
        generation = Generation(origin, Path(tempfile.mkdtemp(dir=self._folder)))
        generation.fetch(self._bucket, listed, self._disturbances)
        ledger = _Ledger(generation, self._wanted.trust)
        if unused := generation.unused_segments:
            self._restored.left_out.append(
                f"{origin.ledger}: the segment after row {generation.row_count:,} is absent, or does not "
                f"continue the ledger. Segments that were not used: {unused:,}."
            )
        if unsigned := generation.row_count - ledger.signed:
            signer = "a trusted key" if self._wanted.trust else "any archived checkpoint"
            self._restored.left_out.append(
                f"{origin.ledger}: rows at its end that are not signed by {signer}: {unsigned:,}."
            )
        return ledger

    # Content

    def _content(self, namespace: _Namespace) -> Iterator[tuple[str, StoredLine]]:
        """Yield a namespace's content a day at a time. Rows can go back and forth between days."""
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        for day, envelopes in groupby(self._not_erased(namespace), lambda each: each.place.day):
            with (folder / day).open("ab") as file:
                file.writelines(_spooled(each) for each in envelopes)
        ciphers = Ciphers(self._keys, namespace.name) if self._keys else None
        for path in sorted(folder.iterdir()):
            end = 0
            with path.open("rb") as file:
                for spooled in file:
                    offset, length, digest, line = spooled[:-1].split(b" ", 3)
                    if len(line) != int(length):  # Its row binds the length that it had in the clear.
                        line = self._decrypted(line, path.name, digest.decode(), ciphers)
                    if line and len(line) == int(length) and int(offset) >= end:
                        end = int(offset) + len(line) + 1
                        yield namespace.name, StoredLine(path.name, int(offset), line)
            path.unlink()

    def _not_erased(self, namespace: _Namespace) -> Iterator[ArchivedEnvelope]:
        for ledger in namespace.ledgers:
            for envelope in ledger.envelopes():
                if namespace.erasure_of(ledger, envelope):
                    self._restored.erased += 1
                elif namespace.erasure_of_key(envelope):
                    # The line stays, without its key. It shows `verify` which erasure accounts for it.
                    self._restored.erased += 1
                    if len(envelope.line) == envelope.place.length:
                        yield envelope
                elif envelope.line:
                    self._restored.envelopes += 1
                    self._keys_in_use.add(envelope.line[KEY_ID].decode(errors="replace"))
                    yield envelope

    def _decrypted(self, line: bytes, day: str, digest: str, ciphers: Ciphers | None) -> bytes:
        cipher = ciphers.for_line(line, day) if ciphers else "gone"
        envelope = None if isinstance(cipher, str) else decrypt(line, cipher)
        if envelope and digest_bytes(envelope) == digest:
            return envelope
        self._not_decrypted += 1
        self._restored.envelopes -= 1
        return b""

    def _keyring(self) -> KeyringCopy:
        """Return only the keys of the restored content. An old keyring may still have erased ones."""
        if self._keys is None:
            return KeyringCopy(iter(()), [], [])
        whole = keyring_of(self._keys)
        # `fill_from` reads the keys after the content, so `_keys_in_use` is complete by then.
        return whole._replace(keys=(each for each in whole.keys if each[2].id in self._keys_in_use))

    def _pauses(self) -> Iterator[tuple[str, str, bytes]]:
        """Yield the notes from which a paused run gets its subject back when it is resumed.

        They come and go, so the archive has none. A part of a store is not written to, and needs none.
        """
        keys, wanted = self._keys, self._wanted
        if keys and not (wanted.namespaces or wanted.until) and "pauses" in keys.collections():
            yield from values_in(keys, "pauses")

    # Day seals

    def _key_values(self, store_id: str) -> Iterator[tuple[str, str, bytes]]:
        if self._keys is None:
            yield RESTORED, WITHOUT_KEYRING, b"This store was restored without its keyring.\n"
        for name in self._first_wanted:
            yield RESTORED, f"{name.namespace}.first", b"%d" % name.generation
        files = _SealFiles(self._bucket, store_id, self._disturbances)
        digests: dict[str, str] = {}
        before = None
        for date in files.dates():
            sealed = files.day(date, before)
            if sealed is None:
                self._restored.left_out.append(f"The seal of {date} is unusable, so the seals end before it.")
                break
            before, openings = sealed
            if self._restored.until and not self._covers(openings):
                break
            digests[date] = sha256(before).hexdigest()
            if openings:
                yield "openings", f"{date}.json", openings
            yield "days", f"{date}.json", before
            yield from (("days", name, anchor) for name, anchor in files.anchors(date, before))
        if index := files.index(digests):
            yield "days", INDEX, index

    def _covers(self, openings: bytes) -> bool:
        """Return whether the restored ledgers have all the rows that a day's seal covers."""
        rows = self._restored.rows
        newest = {name.namespace: name for name in sorted(rows)}
        for opening in _openings_in(openings) or ():
            with suppress(BadNote):
                named, size, _ = Checkpoint.parse(opening.checkpoint)
                origin = Origin.parse(named)
                if origin and any_matches(self._wanted.namespaces or ["*"], origin.ledger.namespace):
                    last = newest.get(origin.ledger.namespace)
                    if last is None or (origin.ledger, size) > (last, rows[last]):
                        return False
        return True


def _end_together(namespaces: list[_Namespace], until: str) -> str:
    """End every namespace at one time, and return it.

    Content that was erased later is left out, and only the `erased` row can account for that. So the time
    moves on until every such row is included.
    """
    while True:
        for namespace in namespaces:
            namespace.end_at(until)
        latest = max((ts for namespace in namespaces for ts in namespace.times_of_erasures()), default=until)
        if latest <= until:
            return until
        until = latest


def _spooled(envelope: ArchivedEnvelope) -> bytes:
    _, offset, length, digest = envelope.place
    return b"%d %d %b %b\n" % (offset, length, digest.encode(), envelope.line)


class _SealFiles:
    """Picks, among all that the archive has under the name of a seal's file, the one that fits."""

    def __init__(self, bucket: Bucket, store_id: str, disturbances: Disturbances) -> None:
        self._bucket = bucket
        self._states: dict[tuple[str, str], list[tuple[StoredObject, str]]] = defaultdict(list)
        for stored in bucket.objects(segments.seals_folder(store_id)):
            disturbances.look_at(stored)
            if stored.versions and (file := SealFile.parse(stored.name)):
                self._states[file.collection, file.name].append((stored, file.digest))

    def dates(self) -> list[str]:
        names = (name for collection, name in self._states if collection == "days" and name != INDEX)
        return sorted(name.removesuffix(".json") for name in names if name.endswith(".json"))

    def day(self, date: str, before: bytes | None) -> tuple[bytes, bytes] | None:
        """Return the day file that follows `before`, and its openings. They are empty if none fit."""
        for data in self._read("days", f"{date}.json", newest_first=False):
            with suppress(InvalidInputError):
                day = Day.parse(data)
                if day.date == date and day.follows(before):
                    candidates = self._read("openings", f"{date}.json", newest_first=False)
                    fitting = (each for each in candidates if _root_of(each) == day.ledgers_root)
                    return data, next(fitting, b"")
        return None

    def anchors(self, date: str, day_file: bytes) -> Iterator[tuple[str, bytes]]:
        """Yield the newest stamp and token of a day file. Both formats hold the digest of what they date."""
        digest = sha256(day_file).digest()
        for name in (f"{date}.ots", f"{date}.tsr"):
            fitting = (data for data in self._read("days", name, newest_first=True) if digest in data)
            yield from ((name, data) for data in islice(fitting, 1))

    def index(self, digests: dict[str, str]) -> bytes | None:
        """Return the newest index, with only the days that have these digests."""
        for data in self._read("days", INDEX, newest_first=True):
            with suppress(ValueError, RecursionError, msgspec.MsgspecError):
                days = msgspec.json.decode(data, type=Index).days
                if listed := [day for day in days if digests.get(day.date) == day.sha256]:
                    return msgspec.json.encode(Index(listed)) + b"\n"
        return None

    def _read(self, collection: str, name: str, *, newest_first: bool) -> Iterable[bytes]:
        """Yield each state of a file. A version counts only if it has the digest that its name gives."""
        states = self._states.get((collection, name), [])
        # An index or a stamp that is brought up to date grows, and that tells apart two of the same second.
        ordered = sorted(states, key=lambda each: (each[0].versions[0].stored_at, each[0].versions[0].size))
        for stored, digest in reversed(ordered) if newest_first else ordered:
            versions = (self._bucket.read(stored.name, each, _LARGEST_SEAL_FILE) for each in stored.versions)
            yield from islice((data for data in versions if data and sha256(data).hexdigest() == digest), 1)


def _openings_in(data: bytes) -> list[Opening] | None:
    with suppress(ValueError, RecursionError, msgspec.MsgspecError):
        return msgspec.json.decode(data, type=list[Opening])
    return None


def _root_of(data: bytes) -> str | None:
    openings = _openings_in(data)
    return None if openings is None else ledgers_root(openings)
