"""Remembering whose a retired envelope is, where its data key does not say so.

An erasure reaches the copies of retired content through the subjects of its data keys. An envelope that was
written before its call had a subject is under a key with no subjects, and only later rows tie it to the
person. So `retire` notes that tie before it removes those rows. There is one note for each namespace and day.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator

import msgspec

from arcaeon_instrument._internal.holds import marked_rows
from arcaeon_instrument._internal.ledger.canonical import Row
from arcaeon_instrument._internal.ledger.encryption import clear_header
from arcaeon_instrument._internal.ledger.entries import place_of_envelope, pseudonyms_of
from arcaeon_instrument._internal.ledger.names import LedgerName
from arcaeon_instrument._internal.reading import RETIRED_NOTE
from arcaeon_instrument._internal.store.protocol import Store
from arcaeon_instrument.errors import DamagedLedgerError


class RetiredEnvelope(msgspec.Struct):
    call: str
    subjects: list[str]  # These are pseudonyms.
    key: str | None = None  # This is None if the envelope was stored in the clear.
    is_key_shared: bool = False  # Calls of other people, or of nobody, need that key too.


Note = dict[str, RetiredEnvelope]  # This has one day's envelopes, by their digests.


class RetiredContent:
    """The notes of one namespace. Whoever changes them holds the store's `sealing` lock.

    They are kept beside the erasure plans, where agents of a database cannot write.
    """

    def __init__(self, store: Store, namespace: str) -> None:
        self._store, self._namespace = store, namespace
        self._saved, self._prefix = store.key_values("erasures"), f"{RETIRED_NOTE}{namespace}@"

    def days(self) -> list[str]:
        names = (name for name in self._saved.names() if not name.endswith(".draft"))
        return [name.removeprefix(self._prefix) for name in names if name.startswith(self._prefix)]

    def of_day(self, day: str) -> Note:
        try:
            return msgspec.json.decode(self._saved.read(self._prefix + day) or b"{}", type=Note)
        except msgspec.MsgspecError:
            raise DamagedLedgerError(
                f"the note {self._prefix}{day}, among the erasures of {self._store.location}, is damaged; "
                "restore it from a backup"
            ) from None

    def add_through(self, last: LedgerName) -> None:
        """Notes the envelopes of the generations that are about to be removed. It can be repeated."""
        names = sorted(name for name in self._store.ledgers() if name.namespace == self._namespace)
        late = self._late_subjects(names)
        unnamed: dict[str, dict[int, tuple[str, RetiredEnvelope]]] = defaultdict(dict)
        for row in self._rows_of_calls([name for name in names if late and name <= last]):
            call = str(row.get("call"))
            if call in late and not pseudonyms_of(row) and (place := place_of_envelope(row)):
                unnamed[place.day][place.offset] = place.digest, RetiredEnvelope(call, sorted(late[call]))
        for day, by_offset in unnamed.items():
            # After an interrupted retirement, only the earlier note has seen all the users of a key.
            self._write(day, self._with_keys(day, by_offset) | self.of_day(day))

    def forget(self, days: Collection[str], digests: Collection[str]) -> None:
        """Removes what an erasure has dealt with."""
        for day in self.days() if days or digests else ():
            note = {} if day in days else self.of_day(day)
            kept = {digest: each for digest, each in note.items() if digest not in digests}
            if day in days or len(kept) < len(note):
                self._write(day, kept)

    def _rows_of_calls(self, names: list[LedgerName]) -> Iterator[Row]:
        return (row for name in names for row in marked_rows(self._store, name, '"call": "'))

    def _late_subjects(self, names: list[LedgerName]) -> dict[str, set[str]]:
        """Returns the pseudonyms of each call that may have got them after its start."""
        late: dict[str, set[str]] = defaultdict(set)
        running_unnamed = set()
        for row in self._rows_of_calls(names):
            op, call, named = row.get("op"), str(row.get("call")), pseudonyms_of(row)
            if op == "tool.start" and not named:
                running_unnamed.add(call)
            elif named and (op == "tool.context" or (op == "tool.end" and call in running_unnamed)):
                late[call].update(named)
            if op == "tool.end":
                running_unnamed.discard(call)
        return late

    def _with_keys(self, day: str, by_offset: dict[int, tuple[str, RetiredEnvelope]]) -> Note:
        """Returns the envelopes that are still stored. A key serves one generation, so all its users show."""
        note: Note = {}
        users: dict[str | None, set[tuple[str, ...]]] = defaultdict(set)
        for _, offset, line in self._store.stored_lines(self._namespace, [day]):
            header, whose = clear_header(line), list[str]()
            if offset in by_offset and line.strip(b"\0 "):
                digest, envelope = by_offset[offset]
                envelope.key, whose = header.key if header else None, envelope.subjects
                note[digest] = envelope
            if header:
                users[header.key].add(tuple(whose))
        for envelope in note.values():
            envelope.is_key_shared = len(users[envelope.key]) > 1
        return note

    def _write(self, day: str, note: Note) -> None:
        if note:
            self._saved.write(self._prefix + day, msgspec.json.encode(note))
        else:
            self._saved.remove(self._prefix + day)
