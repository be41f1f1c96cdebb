"""Verifying stores and files: which ledgers there should be, and what evidence each is held against."""

import os
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from arcaeon_instrument.audit.custody import seconds_at
from arcaeon_instrument.audit.erasure_plans import waiting_plans
from arcaeon_instrument.audit.evidence import Evidence
from arcaeon_instrument.audit.hearing import Hearing
from arcaeon_instrument.audit.ledger_check import LedgerCheck, Source
from arcaeon_instrument.audit.ledgers import ledgers_of
from arcaeon_instrument.audit.report import MISSING, LedgerReport
from arcaeon_instrument.audit.seals import Seals
from arcaeon_instrument.audit.succession import (
    appears,
    ended_before,
    exists,
    hear_successor,
    note_damage_seen,
    opening_of,
    reconcile,
)
from arcaeon_instrument.errors import InvalidInputError
from arcaeon_instrument.ledger.canonical import Row
from arcaeon_instrument.ledger.names import LedgerName
from arcaeon_instrument.ledger.verdict import VerifyResult
from arcaeon_instrument.proof.checkpoints import Origin
from arcaeon_instrument.proof.trust import Policy
from arcaeon_instrument.proof.witnesses.protocol import Statement, Witness
from arcaeon_instrument.store.folder import store_around
from arcaeon_instrument.store.opening import open_store
from arcaeon_instrument.store.protocol import Store
from arcaeon_instrument.store.snapshots import first_row

Progress = Callable[[str, int, int], None]  # a ledger, the bytes read, and the bytes in all


@dataclass
class Verifier:
    strict: bool = False
    progress: Progress | None = None
    trust: Policy | None = None
    witnesses: Sequence[Witness] = ()
    namespace: str | None = None
    since: float | None = None  # generations that had ended by then are left out
    require: Collection[str] = ()

    def path(self, path: Path) -> list[LedgerReport]:
        """A store's folder, its `ledgers` folder, or one ledger file."""
        if not path.is_dir():
            has_checkpoints = path.with_suffix(".checkpoints").exists()
            linked = None if has_checkpoints else store_around(Path(os.path.realpath(path)))
            around = linked or store_around(path)
            if around and _is_the_stores_own(*around):
                return self._file_of_store(path, *around)
            return [self._required(self._lone_file(path))]
        is_inner = path.resolve().name == "ledgers" and not (path / "ledgers").is_dir()
        if not (is_inner or (path / "ledgers").is_dir()) and any(path.glob("*.jsonl")):
            raise InvalidInputError("it is no store; if it is a copy of `ledgers`, give it that name again")
        return self.store(open_store(path.resolve().parent if is_inner else path))

    def store(self, store: Store) -> list[LedgerReport]:
        seals = Seals(store, strict=self.strict)
        names = ledgers_of(store, self.namespace)
        hearing = Hearing(self.witnesses, {str(name): partial(store.checkpoints, name) for name in names})
        if self.witnesses:
            names = ledgers_of(store, self.namespace)  # a witness may know of one that has begun meanwhile
        openings = {name: opening_of(store, name) for name in names}
        expected, elsewhere = self._named_outside(hearing, openings)
        expected |= {name for name in seals.claims if self.namespace in (None, name.namespace)}
        reports, left_out = {}, []
        for name in sorted({*names, *expected}):
            # A ledger's own times are its holder's word, so a witness can overrule them.
            if (
                (since := self.since) is not None
                and ended_before(since, name, openings)
                and not hearing.saw_it_grow_after(str(name), since)
            ):
                left_out.append(name)
            else:
                evidence = self._evidence(hearing, str(name), openings.get(name, {}))
                evidence.claims += seals.claims.get(name, ())
                hear_successor(evidence, name, openings.get(name.next(), {}))
                reports[name] = self._in_store(
                    store, name, evidence, has_successor=name.next() in {*names, *expected}
                )
        reconcile(reports, strict=self.strict)
        self._note_erasures(store, reports)
        for name in left_out:
            if name.next() in reports:
                reports[name.next()].notes.append("Earlier generations were left out, as was asked.")
        return [
            *map(self._required, reports.values()),
            *map(self._not_in_store, sorted(elsewhere)),
            *filter(None, [seals.report]),
        ]

    def _in_store(
        self, store: Store, name: LedgerName, evidence: Evidence, *, has_successor: bool
    ) -> LedgerReport:
        report = self._run(Source.in_store(store, name), evidence, (store, name))
        if not report.verdict and not report.is_missing and not exists(store, name):
            # It was retired meanwhile.
            return LedgerReport(str(name), VerifyResult(ok=None), faults=[MISSING])
        if not has_successor:
            self._note_an_ending(store, name, report)
        return report

    def _note_an_ending(self, store: Store, name: LedgerName, report: LedgerReport) -> None:
        if report.findings.closed_at and not appears(store, name.next()):
            report.leave_unchecked("successor_missing", strict=self.strict)

    def _note_erasures(self, store: Store, reports: dict[LedgerName, LedgerReport]) -> None:
        for _, plan in waiting_plans(store):
            if (newest := store.newest(plan.namespace)) in reports:
                reports[newest].leave_unchecked("erasure_unfinished", strict=self.strict)

    def _lone_file(self, path: Path) -> LedgerReport:
        source, opening = Source.at(path), {}
        if path.is_file():  # a pipe can be read only once
            with source.ledger() as snapshot:
                opening = first_row(snapshot) or {}
        origin = Origin.of(opening)
        ledger = str((origin and origin.ledger) or self.namespace or path.stem)
        evidence = self._evidence(Hearing(self.witnesses, {ledger: source.checkpoints}), ledger, opening)
        return self._run(source, evidence, None)

    def _file_of_store(self, path: Path, store: Store, name: LedgerName) -> list[LedgerReport]:
        """With the store's other evidence."""
        seals, successor = Seals(store, strict=self.strict), opening_of(store, name.next())
        source = Source.in_store(store, name)._replace(label=str(path))
        hearing = Hearing(self.witnesses, {str(name): source.checkpoints})
        evidence = self._evidence(hearing, str(name), opening_of(store, name))
        evidence.claims += seals.claims.get(name, ())
        hear_successor(evidence, name, successor)
        report = self._run(source, evidence, (store, name))
        note_damage_seen(report, successor, strict=self.strict)
        self._note_an_ending(store, name, report)
        self._note_erasures(store, {name: report})
        # A damaged seal may be the one that would have shown a cut.
        return [
            self._required(report),
            *([seals.report] if seals.report and not seals.report.verdict else []),
        ]

    def _evidence(self, hearing: Hearing, ledger: str, opening: Row) -> Evidence:
        evidence = Evidence(self.trust)
        opened = seconds_at(opening.get("ts"))
        hearing.tell(evidence, ledger, opening.get("store"), partial(self._counts, opened=opened))
        return evidence

    def _counts(self, said: Statement, opened: float | None = None) -> bool:
        """With `since`, what a witness saw before both that time and this ledger is of an earlier store."""
        return (
            self.since is None or said.time is None or said.time + 1 >= min(self.since, opened or self.since)
        )

    def _named_outside(
        self, hearing: Hearing, openings: dict[LedgerName, Row]
    ) -> tuple[set[LedgerName], set[str]]:
        """The ledgers that this store is known to have had, and pinned ones that may be another's."""
        stores = {str(row.get("store")) for row in openings.values()}
        namespaces = {name.namespace for name in openings}
        origins = filter(None, map(Origin.parse, self.trust.logs if self.trust else ()))
        expected, elsewhere = {origin.ledger for origin in origins if origin.store in stores}, set()
        for ledger, store in {
            (said.ledger, said.store) for said in hearing.statements() if self._counts(said)
        }:
            name = LedgerName.parse(ledger)
            if name and (name.namespace in namespaces or (store and store in stores)):
                expected.add(name)
            elif self.namespace is None:
                elsewhere.add(ledger)
        return {name for name in expected if self.namespace in (None, name.namespace)}, elsewhere

    def _not_in_store(self, ledger: str) -> LedgerReport:
        report = LedgerReport(ledger, VerifyResult(ok=None))
        report.leave_unchecked("not_in_store", strict=self.strict)
        return report

    def _run(
        self, source: Source, evidence: Evidence, place: tuple[Store, LedgerName] | None
    ) -> LedgerReport:
        is_unreplayed = False
        if place and (is_unreplayed := place[0].is_unreplayed(place[1])):
            source = source._replace(ledger=partial(place[0].replayed_part, place[1]))
        check = LedgerCheck(source, evidence, strict=self.strict)
        for _ in check.steps():
            if self.progress:
                self.progress(source.label, check.done, check.size)
        if is_unreplayed:
            check.report.leave_unchecked("journal_unreplayed", strict=self.strict)
        return check.report

    def _required(self, report: LedgerReport) -> LedgerReport:
        found, unwitnessed = report.findings, report.chain.rows - report.custody.witnessed_through
        if "witnessed" in self.require and unwitnessed > 0:
            report.faults.append(f"required to be witnessed, but its last {unwitnessed:,} rows are not")
        incomplete = (
            found.unfinished
            or found.gaps
            or set(+found.content) - {"intact", "erased"}
            or "retired" in report.bounds
        )
        if "complete" in self.require and incomplete:
            report.faults.append("required to be complete, but has unfinished calls, gaps or absent content")
        return report


def _is_the_stores_own(store: Store, name: LedgerName) -> bool:
    """Any ledger may lie in a folder called `ledgers`. One other trace of it there shows a store."""
    with suppress(FileNotFoundError), store.checkpoints(name):
        return True
    return bool(
        opening_of(store, name.next())
        or store.content_days(name.namespace)
        or name in Seals(store, strict=False).claims
    )
