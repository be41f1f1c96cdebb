"""Checking that a pack has every call that its ledgers record for its subject, and no other.

A complete pack holds its ledgers whole. Their rows show each call's pseudonym and time, so the verifier can
work out for itself which rows the pack owes.
"""

from collections import defaultdict
from collections.abc import Collection, Generator, Iterator
from dataclasses import dataclass
from functools import partial
from zipfile import ZipFile

from arcaeon_instrument._internal.ledger.canonical import Row
from arcaeon_instrument._internal.ledger.chain import ChainWalk
from arcaeon_instrument._internal.ledger.entries import opened, pseudonyms_of
from arcaeon_instrument._internal.ledger.lines import row_in, split_lines
from arcaeon_instrument._internal.ledger.names import LedgerName
from arcaeon_instrument._internal.packs.excerpt import (
    OPS_OF_A_CALL,
    PROVABLE_FILTERS,
    Excerpt,
    LedgerExcerpt,
    RowPlace,
)
from arcaeon_instrument._internal.proof.notes import Note, Origin
from arcaeon_instrument._internal.proof.trust import TrustFile
from arcaeon_instrument._internal.search.filters import Filter, as_patterns, is_spelled_as_in_rows
from arcaeon_instrument._internal.search.records import links_of, related_without_subject
from arcaeon_instrument._internal.verify.results import Check
from arcaeon_instrument._internal.verify.signatures import Claim, Evidence, RootCheck

_CHUNK_BYTES = 1 << 18
_MOST_CALLS_NAMED = 20
_FURTHER_OPS = ("decision", "tool.context")


class _OwedRows:
    """Works out from whole ledgers, taken in order, which rows a complete pack has to hold."""

    def __init__(self, pseudonyms: set[str], wanted: Filter, linked: Collection[str]) -> None:
        self._pseudonyms, self._wanted, self._linked = pseudonyms, wanted, set(linked)
        # A call's key is its namespace and its id. For a call that has not ended, this keeps its start row
        # and the places of its rows so far.
        self._running: dict[tuple[str, str], tuple[Row, list[RowPlace]]] = {}
        self.calls: dict[tuple[str, str], list[RowPlace]] = defaultdict(list)
        self.linked: dict[tuple[str, str], list[RowPlace]] = {}  # These are owed as pauses of `calls`.
        self.named_later: dict[tuple[str, str], list[str]] = {}  # This is filled before any row is taken.
        self.gaps: list[RowPlace] = []
        self.links: set[str] = set()  # These tie the subjects' calls to other calls.
        self.unseen = set(pseudonyms)
        self.at_other_times = self.without_subject = 0

    def take(self, row: Row, place: RowPlace) -> None:
        op, key = row.get("op"), (place[0].namespace, str(row.get("call")))
        if op == "tool.start":
            self._running[key] = (row, [place])
        elif op == "tool.end":
            first, places = self._running.pop(key, (row, []))
            self._settle(key, first, pseudonyms_of(first) + pseudonyms_of(row), [*places, place])
        elif op in _FURTHER_OPS and key in self._running:
            self._running[key][1].append(place)
        elif op in _FURTHER_OPS and key in self.calls:
            self.calls[key].append(place)
        elif op in _FURTHER_OPS and key in self.linked:
            self.linked[key].append(place)
        elif op == "gap" and self._wanted.overlaps(row):
            self.gaps.append(place)

    def finish(self) -> None:
        """Settles the calls that never ended."""
        for key, (start, places) in self._running.items():
            self._settle(key, start, pseudonyms_of(start), places)

    def _settle(self, key: tuple[str, str], first: Row, named: list[str], places: list[RowPlace]) -> None:
        is_in_time = self._wanted.covers(first.get("at" if first.get("op") == "tool.start" else "ts"))
        named = [*named, *self.named_later.get(key, ())]
        is_own = not self._pseudonyms.isdisjoint(named)
        if not (is_own and is_in_time) and " ".join(key) in self._linked:
            self.linked[key] = places
        if not is_own:
            self.without_subject += is_in_time and not named
            return
        self.unseen.difference_update(named)
        self.links |= links_of(first)
        if is_in_time:
            self.calls[key] += places
        elif key not in self.linked:
            self.at_other_times += 1


@dataclass
class CompletenessCheck:
    pack: ZipFile
    ledgers: dict[LedgerName, LedgerExcerpt]
    rows: dict[LedgerName, list[Row]]  # These are the excerpt's rows, parsed.
    trust: TrustFile | None
    notes: list[str]

    def checks(self, excerpt: Excerpt) -> Iterator[Check]:
        # 1. The pack says what it is complete for, in terms that can be applied to rows.
        filters = excerpt.filters
        subjects, opening = as_patterns(filters.get("subject")), bytes.fromhex(excerpt.opening or "")
        if not subjects or len(opening) != 32 * len(subjects) or filters.keys() - PROVABLE_FILTERS:
            yield Check(False, "the pack was made with --complete")
            return
        since, until = (str(filters[end]) if end in filters else None for end in ("since", "until"))
        if not all(time is None or is_spelled_as_in_rows(time) for time in (since, until)):
            yield Check(False, "the pack's times are as `pack` writes them")
            return
        wanted = Filter(as_patterns(filters.get("namespace")), subjects, since=since, until=until)
        by_pseudonym = {
            opened(opening[32 * at : 32 * at + 32], each): each for at, each in enumerate(subjects)
        }
        # 2. Each ledger is here whole, and so are the generations before and after it.
        owed, last_times = _OwedRows(set(by_pseudonym), wanted, excerpt.linked), []
        for name in self.ledgers:
            for row in self._rows_with(name, b'"op": "tool.context"'):
                if row.get("op") == "tool.context":
                    owed.named_later.setdefault((name.namespace, str(row.get("call"))), []).extend(
                        pseudonyms_of(row)
                    )
        for name in sorted(self.ledgers):
            last = yield from self._check_whole_ledger(name, owed)
            neighbours = [LedgerName(name.namespace, name.generation - 1)] if name.generation > 1 else []
            if last.get("op") == "ledger.close":
                neighbours.append(name.next())
            else:
                last_times.append(str(last.get("ts")))
            for neighbour in neighbours:
                if neighbour not in self.ledgers:
                    yield Check(None, f"{neighbour}, which is not in the pack")
        owed.finish()
        # 3. So is every ledger that the trust file names.
        yield from self._check_trusted_ledgers(wanted)
        # 4. The excerpt holds the rows that these ledgers show it to owe.
        if len(owed.linked) < len(excerpt.linked):
            yield Check(False, "the report lists every call of that time")
        yield from self._compare(owed, wanted, as_of=min(last_times, default=None))
        for subject in sorted(by_pseudonym[alias] for alias in owed.unseen):
            yield Check(
                None, f"whether there are calls of {subject}: no row has the pseudonym that the pack gives"
            )
        # 5. No call beside the subject's calls has lost its subject.
        if owed.without_subject:
            yield from self._check_related_calls(owed, wanted)

    def _check_related_calls(self, owed: _OwedRows, wanted: Filter) -> Iterator[Check]:
        rows = (row for name in sorted(self.ledgers) for row in self._rows_with(name, b""))
        related = [row for row in related_without_subject(rows, owed.links) if wanted.covers(row.get("at"))]
        whom = " or ".join(wanted.subject)
        for row in related[:_MOST_CALLS_NAMED]:
            yield Check(
                None,
                f"whether the call {row.get('call')} of {row.get('tool')} concerns {whom}: "
                "it has no subject, but shares a run or a parent with a call that does",
            )
        if more := related[_MOST_CALLS_NAMED:]:
            yield Check(None, f"more calls of that kind: {len(more):,}")

    def _rows_with(self, name: LedgerName, mark: bytes) -> Iterator[Row]:
        member = self.ledgers[name].member
        for lines in split_lines(self._chunks(member)) if member in self.pack.NameToInfo else ():
            yield from filter(None, (row_in(line) for line in lines if mark in line))

    def _chunks(self, member: str) -> Iterator[bytes]:
        with self.pack.open(member) as file:
            yield from iter(partial(file.read, _CHUNK_BYTES), b"")

    def _check_whole_ledger(self, name: LedgerName, owed: _OwedRows) -> Generator[Check, None, Row]:
        """Checks the pack's copy of a ledger, shows its rows to `owed`, and returns its last row."""
        ledger, trust, last = self.ledgers[name], self.trust, dict[str, object]()
        signed = [proof for proof in ledger.proofs if not proof.seal]
        if ledger.member not in self.pack.NameToInfo or not signed:
            yield Check(False, f"{name} is in the pack whole, with a checkpoint")
            return last
        chunks = partial(self._chunks, ledger.member)
        heads = [proof.head() for proof in ledger.proofs]
        evidence = Evidence(claims=[Claim(size, root, "its checkpoint") for _, size, root in heads])
        evidence.add_successor(name, self._first_row_of(name.next()))
        walk, roots = ChainWalk(chunks), RootCheck(evidence.claims)
        for lines in split_lines(chunks()):
            for last in walk.over(lines):
                owed.take(last, (name, walk.line - 1))
            roots.take(lines)
        fault = walk.first_break or next(iter(roots.faults()), None)
        if not fault and walk.line != max(proof.head().size for proof in signed):
            fault = "it goes on past its checkpoint"
        extent = f"{walk.line:,} rows, through {last.get('ts')}"
        yield Check(not fault, f"{name} is whole: {fault or extent}")
        if walk.bounds() and not fault:
            yield Check(None, f"{name}: a part of its chain ({', '.join(walk.bounds())})")
        if trust and trust.needs_witnesses:
            cosigned = (
                each for each in signed if trust.is_met_by(trust.cosigners_of(Note.parse(each.checkpoint)))
            )
            if later := walk.line - max((proof.head().size for proof in cosigned), default=0):
                self.notes.append(f"{name}: its last {later:,} rows are not witnessed.")
        return last

    def _first_row_of(self, name: LedgerName) -> Row:
        ledger = self.ledgers.get(name)
        if ledger is None or ledger.member not in self.pack.NameToInfo:
            return {}
        with self.pack.open(ledger.member) as file:
            return row_in(file.readline(_CHUNK_BYTES)) or {}

    def _check_trusted_ledgers(self, wanted: Filter) -> Iterator[Check]:
        is_as_stated = all(wanted.has_namespace(name.namespace) for name in self.ledgers)
        for origin in filter(None, map(Origin.parse, self.trust.logs if self.trust else ())):
            name = origin.ledger
            if name in self.ledgers:
                continue
            if is_as_stated and not wanted.has_namespace(name.namespace):
                stated = " and ".join(wanted.namespace)
                self.notes.append(f"It is of {stated} alone. The trust file also names {name}.")
            else:
                yield Check(None, f"{name}, which the trust file names, and which is not in the pack")

    def _compare(self, owed: _OwedRows, wanted: Filter, as_of: str | None) -> Iterator[Check]:
        subject = " or ".join(wanted.subject)
        given = {(name, row.position) for name, ledger in self.ledgers.items() for row in ledger.rows}
        withheld = [
            call for (_, call), places in (owed.calls | owed.linked).items() if not given.issuperset(places)
        ]
        for call in withheld[:_MOST_CALLS_NAMED]:
            yield Check(False, f"the call {call}, which concerns {subject}, is in the pack")
        if not given.issuperset(owed.gaps):
            yield Check(False, "the pack shows every gap in that time")
        has_calls = owed.calls or owed.at_other_times
        if has_calls and self._calls_in_excerpt() - owed.calls.keys() - owed.linked.keys():
            yield Check(False, f"the pack has only the calls of {subject} in that time")
        elif has_calls and not withheld:
            when = f" from {wanted.since}" if wanted.since else ""
            when += f" before {wanted.until}" if wanted.until else ""
            when += f", as of {as_of}" if as_of and wanted.is_before_end(as_of) else ""
            covered = ", ".join(map(str, sorted(self.ledgers)))
            yield Check(
                True,
                f"the pack has every call that {covered} recorded for {subject}{when}: {len(owed.calls):,}",
            )
        self.notes.append(
            f"Calls in that time with no subject, which could be anyone's: {owed.without_subject:,}."
        )
        if owed.at_other_times:
            self.notes.append(
                f"Calls of {subject} at other times, which are not in the pack: {owed.at_other_times:,}."
            )

    def _calls_in_excerpt(self) -> set[tuple[str, str]]:
        return {
            (name.namespace, str(row.get("call")))
            for name, rows in self.rows.items()
            for row in rows
            if row.get("op") in OPS_OF_A_CALL
        }
