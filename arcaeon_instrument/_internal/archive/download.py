"""Fetching one generation from an archive into a temporary folder, and reading it from there.

Of the versions of a segment, the oldest one that continues the ledger counts. That is the one which was
locked first. This module checks only the hash chain. Whoever uses the rows checks them against their
checkpoints.
"""

import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

import msgspec

from arcaeon_instrument._internal.archive import segments
from arcaeon_instrument._internal.archive.segments import CHECKPOINT, ENVELOPE, ROW
from arcaeon_instrument._internal.ledger.canonical import RAW_BYTES, Row, digest_bytes
from arcaeon_instrument._internal.ledger.chain import GENESIS, ChainWalk
from arcaeon_instrument._internal.ledger.encryption import KEY_ID
from arcaeon_instrument._internal.ledger.entries import Place, place_of_envelope
from arcaeon_instrument._internal.ledger.lines import parse_record
from arcaeon_instrument._internal.proof.notes import Origin
from arcaeon_instrument._internal.proof.signing import newest_record
from arcaeon_instrument._internal.reading import ContentReader, is_line_for
from arcaeon_instrument._internal.store.bucket import Bucket, Disturbances, StoredObject
from arcaeon_instrument._internal.store.keyring import Ciphers
from arcaeon_instrument._internal.store.ledger_file import snapshot_of
from arcaeon_instrument._internal.store.protocol import Content, Snapshot, Store


class ArchivedEnvelope(NamedTuple):
    """What a row binds. `line` is empty if the archive does not have it."""

    row_number: int
    place: Place
    line: bytes


_DIGEST = re.compile(rf"{RAW_BYTES}:[0-9a-f]{{64}}")

_decode_binding = msgspec.json.Decoder(tuple[int, Place]).decode


class Generation:
    """What an archive has of one ledger. It has no rows if the archive lacks its first segment."""

    def __init__(self, origin: Origin, folder: Path) -> None:
        self.origin = origin
        self.opening: Row = {}
        self.row_count = 0
        self.erasures: list[tuple[int, Row]] = []  # These are the `erased` rows, each with its number.
        self.unused_segments = 0  # These come after one that is absent or unusable.
        self._chain = GENESIS
        self._rows, self._checkpoints, self._envelopes = (
            folder / name for name in ("rows", "checkpoints", "envelopes")
        )
        for path in (self._rows, self._checkpoints, self._envelopes):
            path.touch()

    def rows(self) -> AbstractContextManager[Snapshot]:
        return snapshot_of(self._rows)

    def checkpoints(self) -> AbstractContextManager[Snapshot]:
        return snapshot_of(self._checkpoints)

    def envelopes(self) -> Iterator[ArchivedEnvelope]:
        """Yield one for each row that binds an envelope, in the order of the rows."""
        with self._envelopes.open("rb") as file:
            for binding in file:
                yield ArchivedEnvelope(*_decode_binding(binding), next(file)[:-1])

    @contextmanager
    def content_reader(self, store: Store, later_erasures: Iterable[Row]) -> Iterator[ContentReader]:
        """Open the content for one pass over the rows. The keyring is the store's."""
        namespace = self.origin.ledger.namespace
        with store.content(namespace) as local:
            if local is None:  # A reader who is not given the content is not given the keyring either.
                yield ContentReader(None)
                return
            erasures = [*(row for _, row in self.erasures), *later_erasures]
            yield ContentReader(
                _ArchivedContent(self.envelopes(), erasures, local), Ciphers(store, namespace)
            )

    def fetch(self, bucket: Bucket, listed: Iterable[StoredObject], disturbances: Disturbances) -> None:
        """Download the segments that are in `listed`, for as long as each continues the one before."""
        numbered = {}
        for stored in listed:
            disturbances.look_at(stored)
            if parsed := segments.parse_segment_name(stored.name):
                numbered[parsed[1]] = stored
        number = 0
        while number in numbered and self._take_any_version(bucket, numbered[number]):
            number += 1
        self.unused_segments = len(numbered) - number

    def _take_any_version(self, bucket: Bucket, stored: StoredObject) -> bool:
        for version in stored.versions:
            data = bucket.read(stored.name, version, segments.MOST_SEGMENT_BYTES)
            if data and (lines := segments.unpack(data)) and self._take(lines):
                return True
        return False

    def _take(self, lines: list[bytes]) -> bool:
        """Add a segment if it continues the ledger, and otherwise change nothing."""
        walk = ChainWalk(tuple, strict=True)
        walk.line, walk.chain = self.row_count, self._chain
        opening = self.opening
        rows: list[bytes] = []
        checkpoints: list[bytes] = []
        envelopes: list[bytes] = []  # This has two lines for each: where it belongs, and then the envelope.
        erasures: list[tuple[int, Row]] = []
        place = None
        for tagged in lines:
            kind, line = tagged[: len(ROW)], tagged[len(ROW) :]
            if kind == ROW and (parsed := list(walk.over([line]))) and not walk.last_break:
                row = parsed[0]
                rows.append(line)
                opening = opening or row
                if row.get("op") == "erased":
                    erasures.append((walk.line, row))
                if place := _usable_place(row):
                    envelopes += (msgspec.json.encode((walk.line, place)), b"")
            elif kind == ENVELOPE:
                if place and is_line_for(place, line):
                    envelopes[-1] = line
            elif kind == CHECKPOINT and parse_record(line):
                checkpoints.append(line)
            else:
                return False
        if Origin.of(opening) != self.origin:
            return False
        for path, added in (
            (self._rows, rows),
            (self._checkpoints, checkpoints),
            (self._envelopes, envelopes),
        ):
            with path.open("ab") as file:
                file.writelines(line + b"\n" for line in added)
        self.opening, self.row_count, self._chain = opening, walk.line, walk.chain
        self.erasures += erasures
        return True


def _usable_place(row: Row) -> Place | None:
    """Return the place of a row's envelope, unless no store could have an envelope there."""
    place = place_of_envelope(row)
    return place if place and _is_usable(place) else None


def _is_usable(place: Place) -> bool:
    return max(place.offset, place.length) < 1 << 48 and bool(_DIGEST.fullmatch(place.digest))


class _ArchivedContent:
    """Serves the envelopes of a generation. They have to be asked for once each, in the order of the rows."""

    def __init__(self, envelopes: Iterator[ArchivedEnvelope], erasures: list[Row], local: Content) -> None:
        self._envelopes, self._erasures, self._local = envelopes, iter(erasures), local

    def read(self, place: Place) -> bytes | None:
        found = (each.line for each in self._envelopes if each.place == place)
        return (next(found, None) or None) if _is_usable(place) else None

    def new_erasures(self) -> Iterator[Row]:
        yield from self._erasures
        yield from self._local.new_erasures()


@contextmanager
def downloaded(bucket: Bucket, origin: Origin, disturbances: Disturbances) -> Iterator[Generation]:
    with tempfile.TemporaryDirectory(prefix="arcaeon-") as folder:
        generation = Generation(origin, Path(folder))
        generation.fetch(bucket, bucket.objects(segments.segments_folder(origin)), disturbances)
        yield generation


def what_archive_lacks(bucket: Bucket, store: Store, origin: Origin) -> str | None:
    """Compare a generation with its archived copy, and describe the first thing that is not there."""
    name = origin.ledger
    with downloaded(bucket, origin, Disturbances()) as generation:
        if _digest_of(generation.rows()) != _digest_of(store.snapshot(name)):
            return "some of its rows"
        signed = newest_record(store, name)
        with generation.checkpoints() as checkpoints:
            if signed and signed not in map(parse_record, checkpoints.lines_backward()):
                return "its last checkpoint"
        with store.content(name.namespace) as content:
            for number, place, line in generation.envelopes():
                stored = content.read(place) if content else None
                if stored and not _is_copy(store, name.namespace, place, stored, line):
                    return f"the content of its row {number:,}"
    return None


def _is_copy(store: Store, namespace: str, place: Place, stored: bytes, archived: bytes) -> bool:
    """Return whether nothing is lost if only the archived form of an envelope is kept."""
    if is_line_for(place, stored):
        return archived == stored
    if digest_bytes(stored) != place.digest:
        return True  # It has been erased.
    # It was encrypted on the way, under a key that the keyring has to have.
    key_id = archived[KEY_ID]
    return key_id.isalnum() and store.keyring().find(namespace, place.day, key_id.decode()) is not None


def _digest_of(opened: AbstractContextManager[Snapshot]) -> bytes:
    digest = sha256()
    with opened as snapshot:
        for chunk in snapshot.chunks():
            digest.update(chunk)
    return digest.digest()
