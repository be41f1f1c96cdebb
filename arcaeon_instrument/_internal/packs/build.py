"""Making an excerpt of a store, and writing it as a pack. Agents may go on writing meanwhile."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from operator import methodcaller
from typing import BinaryIO
from zipfile import ZIP_DEFLATED, ZipFile

import msgspec

from arcaeon_instrument._internal.ledger import clock
from arcaeon_instrument._internal.ledger.entries import erased_by, place_of_envelope, pseudonyms_of
from arcaeon_instrument._internal.ledger.lines import CheckpointRecord, row_in
from arcaeon_instrument._internal.ledger.names import LedgerName, any_matches
from arcaeon_instrument._internal.packs.excerpt import (
    EVIDENCE,
    MAX_EXCERPT_BYTES,
    REPORT,
    Excerpt,
    ExcerptRow,
    LedgerExcerpt,
    PageTrust,
    RowsProof,
    Seal,
    companions,
    page_digest,
    rendered,
)
from arcaeon_instrument._internal.packs.prove import newest_cosigned
from arcaeon_instrument._internal.proof import merkle
from arcaeon_instrument._internal.proof.day_files import Opening, days_on
from arcaeon_instrument._internal.proof.ledger_tree import with_tree
from arcaeon_instrument._internal.proof.notes import Checkpoint, Origin, to_base64
from arcaeon_instrument._internal.proof.signing import newest_record, sign_if_possible
from arcaeon_instrument._internal.proof.trust import TrustFile
from arcaeon_instrument._internal.reading import MISSING_LEDGER, opening_of, pseudonym_in
from arcaeon_instrument._internal.search.filters import Filter
from arcaeon_instrument._internal.search.finder import Key, Search, searching
from arcaeon_instrument._internal.search.records import LoadedRow, RecordedCall, earlier_calls
from arcaeon_instrument._internal.store.protocol import Store
from arcaeon_instrument._internal.store.queries import end_of_whole_rows
from arcaeon_instrument.errors import DamagedLedgerError, InvalidInputError

# Rows with these ops are not part of a call, but a reader needs them to judge the calls.
_CONTEXT_OPS = ("ledger.open", "gap", "erased", "policy", "retired", "chain_break_declared")


def make_excerpt(
    store: Store, wanted: Filter, trust: TrustFile | None, *, every_ledger: bool = False
) -> Excerpt:
    """Returns the wanted calls, as of one checkpoint of each ledger."""
    # 1. Sign the new rows, if the key is here. Nothing is signed over a break.
    with searching(store, wanted.namespace) as search:
        sizes = {name: _size_of(store, name) for name in search.names}
        if not search.breaks:
            sign_if_possible(store, search.names)
    # 2. Where the checkpoint covers all the rows that were there at the start, leave out any later ones.
    records = {name: record for name in sizes if (record := newest_record(store, name))}
    ends = {
        name: Checkpoint.in_note(record.checkpoint).size
        for name, record in records.items()
        if record.length >= sizes[name]
    }
    # 3. Choose the rows.
    chosen = _ChosenRows(ends)
    with searching(store, wanted.namespace) as search:
        aliases = {pseudonym_in(store, each) for each in wanted.subject}
        chosen.choose(search, wanted, aliases, every_ledger=every_ledger)
    # 4. Prove them.
    ledgers, breaks = [], [*search.breaks, *_missing_ledgers(store, wanted, trust)]
    for name, by_position in sorted(chosen.rows.items()):
        ledger = LedgerExcerpt(str(name), [by_position[position] for position in sorted(by_position)], [])
        ledger.encrypted = sorted(chosen.encrypted[name])
        ledgers.append(ledger)
        if name in records:
            try:
                ledger.proofs = proofs_for(store, name, records[name], ledger.rows)
            except DamagedLedgerError as error:
                breaks.append(str(error))
    return Excerpt(
        format="arcaeon-pack/1",
        made=clock.now(),
        filters=wanted.given(),
        ledgers=ledgers,
        witnesses=[str(each.key) for each in trust.witnesses.values()] if trust else [],
        trust=PageTrust.of(trust, ledgers) if trust else None,
        breaks=breaks,
        # Only the number is given, because a file's name may show another customer's namespace.
        unrecognised=len(store.unrecognised()),
        page=page_digest(),
        linked=chosen.linked,
    )


def _missing_ledgers(store: Store, wanted: Filter, trust: TrustFile | None) -> list[str]:
    """Describes each ledger that the trust file lists for this store, and that is newer than any here."""
    if trust is None:
        return []
    names = store.ledgers()
    ids = {str(opening_of(store, name).get("store")) for name in names}
    newest = {name.namespace: name.generation for name in names}
    listed = (origin.ledger for origin in map(Origin.parse, trust.logs) if origin and origin.store in ids)
    return [
        f"{name}: {MISSING_LEDGER}"
        for name in listed
        if wanted.has_namespace(name.namespace) and name.generation > newest.get(name.namespace, 0)
    ]


def _size_of(store: Store, name: LedgerName) -> int:
    with suppress(FileNotFoundError), store.snapshot(name) as snapshot:
        return end_of_whole_rows(snapshot)
    return 0


class _ChosenRows:
    def __init__(self, ends: dict[LedgerName, int]) -> None:
        self._ends = ends
        self._size = 0
        self.linked: list[str] = []
        self.rows: dict[LedgerName, dict[int, ExcerptRow]] = defaultdict(dict)
        self.encrypted: dict[LedgerName, set[int]] = defaultdict(set)

    def choose(self, search: Search, wanted: Filter, aliases: set[str], *, every_ledger: bool) -> None:
        """If the filter names subjects, no content is taken that may concern anyone else alone."""
        runs, policies, erased = set[str](), set[str](), set[tuple[str, str]]()
        taken: set[Key] = set()
        links: dict[Key, set[str]] = {}  # For each earlier call that is needed, this has whom it may concern.

        def take(call: RecordedCall, rows: list[LoadedRow], *, is_theirs: bool = True) -> None:
            taken.add((call["namespace"], call["call"]))
            policies.add(str((call["policy"] or {}).get("digest")))
            concerned = _concerned_by(rows)
            for found in rows:
                may_be_shown = is_theirs and concerned.issuperset(pseudonyms_of(found.row))
                self._add(found, with_content=not wanted.subject or may_be_shown)
                if found.state == "erased" and (place := place_of_envelope(found.row)):
                    erased.update((found.name.namespace, key) for key in (place.digest, place.day))
                links.update({(call["namespace"], each): concerned for each in earlier_calls(found.row)})

        for call, rows in search.calls_with_rows(wanted):
            # A writer can add a row that names a second person, who must not get the first one's content.
            is_theirs = not aliases.isdisjoint(_concerned_by(rows)) or any(
                any_matches(wanted.subject_patterns, each) for each in call["subjects"]
            )
            take(call, rows, is_theirs=is_theirs)
            if call["run"]:
                runs.add(call["run"])
        # A person's decision is on the paused call, which may be on another day, or have another status.
        asked: set[Key] = set()
        while needed := links.keys() - taken - asked:
            asked |= needed
            for call, rows in search.calls_with_rows(Filter(), sorted(needed)):
                key = (call["namespace"], call["call"])
                if not wanted.subject or _concerned_by(rows) <= links[key]:
                    take(call, rows)
                    self.linked.append(" ".join(key))
        for _, rows in search.runs_with_rows(Filter(), runs):
            for found in rows:
                if found.row.get("op") != "run.usage":
                    self._add(found, with_content=False)  # A run's evidence may concern anyone.
        # A namespace may be another customer's, so one with nothing to show is not even named.
        namespaces = {name.namespace for name in (search.names if every_ledger else self.rows)}
        for found in search.rows_with_op(*_CONTEXT_OPS):
            row, namespace = found.row, found.name.namespace
            if namespace not in namespaces:
                continue
            if row["op"] == "erased":
                if any((namespace, key) in erased for key in erased_by(row)):
                    self._add(found, with_content=False)
            elif row["op"] == "policy":
                if str(row.get("digest")) in policies:
                    policies.remove(str(row.get("digest")))
                    self._add(
                        found, with_content=not wanted.subject
                    )  # A policy's rules may name other subjects.
            elif row["op"] != "gap" or wanted.overlaps(row):
                self._add(found, with_content=False)

    def _add(self, found: LoadedRow, *, with_content: bool) -> None:
        if found.line > self._ends.get(found.name, found.line):
            return
        position = found.line - 1
        content = found.content.decode() if with_content and found.state == "intact" else None
        self.rows[found.name][position] = ExcerptRow(position, found.text.decode().rstrip("\r"), content)
        if with_content and found.state == "encrypted":
            self.encrypted[found.name].add(position)
        self._size += len(found.text) + len(content or "")
        if self._size > MAX_EXCERPT_BYTES:
            raise InvalidInputError(
                f"those calls come to over {MAX_EXCERPT_BYTES >> 20} MiB; narrow the filters"
            )


def _concerned_by(rows: list[LoadedRow]) -> set[str]:
    """Returns the pseudonyms of a call's subjects."""
    return set(next(filter(None, (pseudonyms_of(each.row) for each in rows)), ()))


def proofs_for(
    store: Store, name: LedgerName, newest: CheckpointRecord, rows: list[ExcerptRow]
) -> list[RowsProof]:
    """Proves the rows under the newest checkpoint, then the newest cosigned one, and then the day seals."""
    signed, records = Checkpoint.in_note(newest.checkpoint), [newest]
    if cosigned := newest_cosigned(store, name, 0):
        size = Checkpoint.in_note(cosigned.checkpoint).size
        if size == signed.size:
            records = [cosigned]
        elif size < signed.size:
            records = [newest, cosigned]
    proofs = [RowsProof(record.checkpoint, [], vkey=record.vkey) for record in records]
    # The opening row is left out, or every pack would hold the store's first sealed day.
    proofs += _seal_proofs(store, signed.origin, [each for each in rows if each.position])
    for proof in proofs:
        hashes = with_tree(store, name, proof.head(), methodcaller("inclusion_of", proof.leaves(rows)))
        proof.hashes = list(map(to_base64, hashes))
    return proofs


def _seal_proofs(store: Store, origin: str, rows: list[ExcerptRow]) -> Iterator[RowsProof]:
    """Puts each row under the first day that sealed it. The proofs still lack their hashes."""
    saved, sealed = store.key_values("openings"), set(days_on(store.key_values("days")))
    for date in days_on(saved):
        if not rows:
            return
        written = str((row_in(rows[0].row.encode()) or {}).get("ts"))[:10]
        if date < written or date not in sealed:
            continue
        try:
            openings = msgspec.json.decode(saved.read(f"{date}.json") or b"", type=list[Opening])
        except (ValueError, msgspec.MsgspecError) as error:
            raise DamagedLedgerError(f"the seal of {date} is damaged: {error}") from None
        for position, opening in enumerate(openings):
            if not opening.checkpoint.startswith(f"{origin}\n"):
                continue
            size = Checkpoint.parse(opening.checkpoint).size
            if size > rows[0].position:
                seal = Seal(date, opening.salt, position, len(openings), _path(position, openings))
                yield RowsProof(opening.checkpoint, [], rows[0].position, seal=seal)
                rows = [each for each in rows if each.position >= size]
            break


def _path(position: int, openings: list[Opening]) -> list[str]:
    leaves = [each.leaf for each in openings]

    def subtree(level: int, index: int) -> bytes:
        return merkle.root_of(leaves[index << level : (index + 1) << level])

    return list(map(to_base64, merkle.prove_many([position], len(leaves), subtree)))


def write_pack(file: BinaryIO, store: Store, excerpt: Excerpt) -> None:
    with ZipFile(file, "w", ZIP_DEFLATED, compresslevel=3) as pack:
        for name, chunks in _members(store, excerpt):
            with pack.open(name, "w", force_zip64=name.startswith("ledgers/")) as member:
                member.writelines(chunks)


def _members(store: Store, excerpt: Excerpt) -> Iterator[tuple[str, Iterable[bytes]]]:
    for name, data in companions().items():
        yield name, [data]
    yield REPORT, [rendered(excerpt)]
    yield EVIDENCE, [msgspec.json.encode(excerpt)]
    for name in sorted(excerpt.day_files()):
        if found := store.key_values("days").read(name.removeprefix("days/")):
            yield name, [found]
    for ledger in excerpt.ledgers if excerpt.opening else ():
        whole = LedgerName.parse(ledger.name)
        if whole and ledger.proofs:
            length = with_tree(store, whole, ledger.proofs[0].head(), lambda built: built.length)
            with store.snapshot(whole) as snapshot:
                yield ledger.member, snapshot.chunks(0, length)
