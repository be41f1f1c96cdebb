"""That a pack has every call which its ledgers record for its subject."""

from collections.abc import Generator, Iterator
from functools import partial
from zipfile import ZipFile

from arcaeon_instrument.audit.evidence import Claim
from arcaeon_instrument.audit.filters import Filter, is_spelled_as_rows_are
from arcaeon_instrument.audit.packs.excerpt import Excerpt, LedgerExcerpt
from arcaeon_instrument.audit.packs.proving import checkpoint_of
from arcaeon_instrument.audit.proof_check import Check
from arcaeon_instrument.audit.tree_check import TreeCheck
from arcaeon_instrument.ledger.canonical import Row
from arcaeon_instrument.ledger.lines import split_lines
from arcaeon_instrument.ledger.names import LedgerName
from arcaeon_instrument.ledger.subjects import opened
from arcaeon_instrument.ledger.walk import ChainWalk
from arcaeon_instrument.proof.checkpoints import Origin
from arcaeon_instrument.proof.notes import Note
from arcaeon_instrument.proof.trust import Policy

PROVABLE_FILTERS = {"subject", "namespace", "since", "until"}

_CHUNK = 1 << 18
_Place = tuple[str, int]


class _Tally:
    """Of one namespace, over its generations in order."""

    def __init__(self, alias: str, wanted: Filter) -> None:
        self._alias, self._wanted = alias, wanted
        # By call: its subject, whether it is in the time asked for, and its rows so far.
        self._running: dict[object, tuple[object, bool, list[_Place]]] = {}
        self.owed: dict[object, list[_Place]] = {}
        self.gaps: list[_Place] = []
        self.at_other_times = self._without_subject = 0

    def take(self, row: Row, place: _Place) -> None:
        op, call = row.get("op"), str(row.get("call"))
        if op == "tool.start":
            self._running[call] = (row.get("subject"), self._wanted.covers(row.get("at")), [place])
        elif op == "tool.end":
            subject, is_in_time, places = self._running.pop(
                call, (None, self._wanted.covers(row.get("ts")), [])
            )
            self._settle(call, subject or row.get("subject"), is_in_time, [*places, place])
        elif op == "gap" and self._wanted.overlaps(row):
            self.gaps.append(place)
        elif op == "decision" and call in self.owed:
            self.owed[call].append(place)

    def finish(self) -> int:
        """Gives the number of calls in that time with no subject."""
        while self._running:
            call, known = self._running.popitem()
            self._settle(call, *known)
        return self._without_subject

    def _settle(self, call: object, subject: object, is_in_time: bool, places: list[_Place]) -> None:
        if subject == self._alias and is_in_time:
            self.owed.setdefault(call, []).extend(places)
        self.at_other_times += subject == self._alias and not is_in_time
        self._without_subject += subject is None and is_in_time


def check_completeness(
    pack: ZipFile, excerpt: Excerpt, trust: Policy | None, notes: list[str]
) -> Iterator[Check]:
    subject, opening = excerpt.filters.get("subject"), bytes.fromhex(excerpt.opening or "")
    if not subject or len(opening) != 32 or excerpt.filters.keys() - PROVABLE_FILTERS:
        yield Check(False, "the pack was made with --complete")
        return
    if not all(
        is_spelled_as_rows_are(excerpt.filters[end]) for end in ("since", "until") if end in excerpt.filters
    ):
        yield Check(False, "the pack's times are as `pack` writes them")
        return
    wanted, tallies = Filter(**excerpt.filters), dict[str, _Tally]()
    by_name = {LedgerName.parse(each.name) or LedgerName(each.name): each for each in excerpt.ledgers}
    ends: list[str] = []
    for name, ledger in sorted(by_name.items()):
        tally = tallies.setdefault(name.namespace, _Tally(opened(opening, subject), wanted))
        last = yield from _check_whole(pack, ledger, tally, trust, notes)
        neighbours = []
        if last.get("op") == "ledger.close":
            neighbours.append(name.next())
        else:
            ends.append(str(last.get("ts")))
        if name.generation > 1:
            neighbours.append(LedgerName(name.namespace, name.generation - 1))
        yield from (
            Check(None, f"{each}, which is not in the pack") for each in neighbours if each not in by_name
        )
    for origin in filter(None, map(Origin.parse, trust.logs if trust else ())):
        if origin.ledger in by_name:
            continue
        if set(tallies) == {wanted.namespace} and origin.ledger.namespace != wanted.namespace:
            notes.append(f"It is of {wanted.namespace} alone. The trust policy also names {origin.ledger}.")
        else:
            yield Check(None, f"{origin.ledger}, which the trust policy names, and which is not in the pack")

    without_subject = sum(tally.finish() for tally in tallies.values())
    given = {(ledger.name, row.position) for ledger in excerpt.ledgers for row in ledger.rows}
    owed = [(call, places) for tally in tallies.values() for call, places in tally.owed.items()]
    withheld = [call for call, places in owed if not given.issuperset(places)]
    yield from (
        Check(False, f"the call {call}, which concerns {subject}, is in the pack") for call in withheld[:20]
    )
    if not all(given.issuperset(tally.gaps) for tally in tallies.values()):
        yield Check(False, "the pack shows every gap in that time")
    elsewhen = sum(tally.at_other_times for tally in tallies.values())
    if not (owed or elsewhen):
        yield Check(
            None, f"whether there are calls of {subject}: an opening that matches no row proves nothing"
        )
    elif not withheld:
        when = "".join(
            f" {word} {time}" for word, time in (("from", wanted.since), ("before", wanted.until)) if time
        )
        when += f", as of {min(ends)}" if ends and min(ends) < (wanted.until or "~") else ""
        covered = ", ".join(map(str, sorted(by_name)))
        yield Check(
            True, f"the pack has every call that {covered} recorded for {subject}{when}: {len(owed):,}"
        )
    notes.append(f"Calls in that time with no subject, which could be anyone's: {without_subject:,}.")
    if elsewhen:
        notes.append(f"Calls of {subject} at other times, which are not in the pack: {elsewhen:,}.")


def _check_whole(
    pack: ZipFile, ledger: LedgerExcerpt, tally: _Tally, trust: Policy | None, notes: list[str]
) -> Generator[Check, None, Row]:
    """Gives its last row."""
    member, last = f"ledgers/{ledger.name}.jsonl", dict[str, object]()
    signed = [proof for proof in ledger.proofs if not proof.seal]
    if member not in pack.NameToInfo or not signed:
        yield Check(False, f"{ledger.name} is in the pack whole, with a checkpoint")
        return last

    def chunks() -> Iterator[bytes]:
        with pack.open(member) as file:
            yield from iter(partial(file.read, _CHUNK), b"")

    heads = list(map(checkpoint_of, ledger.proofs))
    walk = ChainWalk(chunks)
    roots = TreeCheck([Claim(size, root, "its checkpoint") for _, size, root in heads])
    for lines in split_lines(chunks()):
        for last in walk.over(lines):
            tally.take(last, (ledger.name, walk.line - 1))
        roots.take(lines)
    fault = walk.first_break or next(iter(roots.faults()), None)
    if not fault and walk.line != max(checkpoint_of(proof).size for proof in signed):
        fault = "it goes on past its checkpoint"
    extent = f"{walk.line:,} rows, through {last.get('ts')}"
    yield Check(not fault, f"{ledger.name} is whole: {fault or extent}")
    if trust and trust.needs_witnesses:
        met = (proof for proof in signed if trust.is_met_by(trust.cosigners_of(Note.parse(proof.checkpoint))))
        if later := walk.line - max((checkpoint_of(proof).size for proof in met), default=0):
            notes.append(f"{ledger.name}: its last {later:,} rows are not witnessed.")
    return last
