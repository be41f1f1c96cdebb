"""Verifying a store or a file: which ledgers there should be, and what they say about each other."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from arcaeon_instrument._internal.archive.download import downloaded
from arcaeon_instrument._internal.holds import breaches, rows_that_keep
from arcaeon_instrument._internal.ledger.canonical import Row
from arcaeon_instrument._internal.ledger.chain import VerifyResult
from arcaeon_instrument._internal.ledger.entries import key_fingerprint
from arcaeon_instrument._internal.ledger.names import LedgerName, any_matches
from arcaeon_instrument._internal.proof.notes import BadNote, Checkpoint, Origin
from arcaeon_instrument._internal.proof.trust import TrustFile
from arcaeon_instrument._internal.proof.witnesses import Statement, Witness
from arcaeon_instrument._internal.reading import (
    MISSING_LEDGER,
    exists,
    is_left_out_of_restore,
    ledgers_of,
    opening_of,
    unfinished_erasures,
)
from arcaeon_instrument._internal.store.bucket import Bucket, Disturbances
from arcaeon_instrument._internal.store.folder import store_around
from arcaeon_instrument._internal.store.opening import open_store
from arcaeon_instrument._internal.store.protocol import Store
from arcaeon_instrument._internal.store.queries import first_row
from arcaeon_instrument._internal.verify.ledger import Doubt, LedgerCheck, Source, no_content
from arcaeon_instrument._internal.verify.results import OTHER_FILES, LedgerReport
from arcaeon_instrument._internal.verify.signatures import Claim, Evidence, SealCheck
from arcaeon_instrument._internal.verify.witnesses import WitnessAnswers, seconds_at
from arcaeon_instrument.errors import InvalidInputError

REQUIREMENTS = ("signed", "witnessed", "complete")

# A rotation opens its next generation within this time.
_ROTATION_SECONDS = 2
_MOST_UNRECOGNISED_NAMED = 20
_LEFT_OUT = "Earlier generations were left out, as was asked."

# A progress function is given a ledger's label, the bytes checked so far, and the bytes in all.
Progress = Callable[[str, int, int], None]


@dataclass
class Verifier:
    """Holds the standard that the user asked for, and checks stores and files to it."""

    strict: bool = False
    progress: Progress | None = None
    trust: TrustFile | None = None
    witnesses: Sequence[Witness] = ()
    namespaces: Sequence[str] = ()  # These are patterns. If there are none, every namespace is checked.
    since: float | None = None  # Generations that had ended by this time are left out.
    require: Collection[str] = ()
    workers: int = 1  # With more than one, long ledgers are checked by forked processes.
    archives: bool = False  # If this is true, a retired generation is checked where it was archived.

    def path(self, path: Path) -> list[LedgerReport]:
        """Checks a store's folder, its `ledgers` folder, or one ledger file."""
        if not path.is_dir():
            return self._file(path)
        has_ledgers = (path / "ledgers").is_dir()
        if path.resolve().name == "ledgers" and not has_ledgers:
            return self.store(open_store(path.resolve().parent))
        if not has_ledgers and any(path.glob("*.jsonl")):
            raise InvalidInputError("it is no store; if it is a copy of `ledgers`, give it that name again")
        return self.store(open_store(path))

    def store(self, store: Store) -> list[LedgerReport]:
        return _StoreCheck(self, store).all_ledgers()

    def run(self, source: Source, evidence: Evidence) -> LedgerCheck:
        check = LedgerCheck(source, evidence, strict=self.strict, require=self.require, workers=self.workers)
        for _ in check.steps():
            if self.progress:
                self.progress(source.label, check.bytes_done, check.bytes_in_all)
        return check

    def witness_evidence(self, answers: WitnessAnswers, ledger: str, opening: Row) -> Evidence:
        evidence = Evidence(self.trust)
        is_relevant = partial(self.is_relevant, opened=seconds_at(opening.get("ts")))
        answers.add_to(evidence, ledger, opening.get("store"), is_relevant)
        return evidence

    def is_relevant(self, statement: Statement, opened: float | None = None) -> bool:
        """A statement from before both `since` and the ledger's start is taken to be of an earlier store."""
        if self.since is None or statement.time is None:
            return True
        # Witnesses give whole seconds, so one second is added.
        return statement.time + 1 >= min(self.since, opened or self.since)

    def apply_requirements(self, report: LedgerReport) -> LedgerReport:
        """Counts as breaks the findings that `require` names."""
        found, attestation = report.findings, report.attestation
        is_right_key = attestation.key_is == "given" or not (self.trust and self.trust.logs)
        unsigned = report.chain.rows - (attestation.signed_through if is_right_key else 0)
        if "signed" in self.require and unsigned > 0:
            report.faults.append(f"required to be signed, but rows at its end are not: {unsigned:,}")
        if "witnessed" in self.require and (unwitnessed := report.unwitnessed_rows):
            report.faults.append(f"required to be witnessed, but rows at its end are not: {unwitnessed:,}")
        lacks_content = set(+found.content) - {"intact", "erased"}
        is_incomplete = found.unfinished or found.gaps or lacks_content or "retired" in report.bounds
        if "complete" in self.require and is_incomplete:
            report.faults.append("required to be complete, but has unfinished calls, gaps or absent content")
        return report

    def _file(self, path: Path) -> list[LedgerReport]:
        """A file that is in its place in a store, or a link to one, is checked with the store's evidence."""
        has_checkpoints = path.with_suffix(".checkpoints").exists()
        linked = None if has_checkpoints else store_around(Path(os.path.realpath(path)))
        around = linked or store_around(path)
        if around:
            check = _StoreCheck(self, around[0])
            if check.knows(around[1]):
                return check.one_ledger(around[1], label=str(path))

        source, opening = Source.at(path), {}
        if path.is_file():  # A pipe can be read only once.
            with source.ledger() as snapshot:
                opening = first_row(snapshot) or {}
        origin = Origin.of(opening)
        ledger = str((origin and origin.ledger) or next(iter(self.namespaces), path.stem))
        answers = WitnessAnswers(self.witnesses, {ledger: source.checkpoints})
        report = self.run(source, self.witness_evidence(answers, ledger, opening)).report
        return [self.apply_requirements(report)]


class _StoreCheck:
    """One verification of one store."""

    def __init__(self, verifier: Verifier, store: Store) -> None:
        self._verifier, self._store, self._strict = verifier, store, verifier.strict
        # The seals are read before any row, so that the ledgers can only be ahead of them.
        self._seals = SealCheck(store, strict=verifier.strict)
        self._answers = WitnessAnswers((), {})
        self._checks: dict[LedgerName, LedgerCheck] = {}
        self._rechecks: dict[LedgerName, LedgerCheck] = {}
        self._archived_erasures: dict[str, list[Row]] = defaultdict(list)

    def knows(self, name: LedgerName) -> bool:
        """Any ledger may lie in a folder called `ledgers`. One other trace of it shows a real store."""
        with suppress(FileNotFoundError), self._store.checkpoints(name):
            return True
        has_successor = bool(opening_of(self._store, name.next()))
        return has_successor or bool(self._store.content_days(name.namespace)) or name in self._seals.claims

    def all_ledgers(self) -> list[LedgerReport]:
        store, namespaces = self._store, self._verifier.namespaces
        # 1. Ask the witnesses. They may know of a ledger that began meanwhile, so list the ledgers again.
        names = ledgers_of(store, namespaces)
        if self._verifier.witnesses:
            self._ask_witnesses(names)
            names = ledgers_of(store, namespaces)
        # 2. Add the ledgers that a witness, a seal or the trust file names. They have to be here too.
        openings = {name: opening_of(store, name) for name in names}
        named_outside, of_other_stores = self._named_outside(openings)
        expected = {*names, *named_outside}
        # 3. Check each ledger by itself, except those that `since` leaves out.
        left_out = self._left_out(expected, openings)
        for name in sorted(expected - left_out):
            self._checks[name] = check = self._check(name)
            if name.next() not in expected:
                self._judge_ending(name, check)
        for name in left_out:
            if name.next() in self._checks:
                self._checks[name.next()].report.notes.append(_LEFT_OUT)
        # 4. Settle what only another ledger can show or explain.
        self._settle_generations()
        self._judge_store_ids()
        self._settle_erasures()
        self._judge_holds()
        # 5. Report what belongs to no ledger here.
        return [
            *(self._verifier.apply_requirements(check.report) for check in self._checks.values()),
            *map(self._not_in_store, sorted(of_other_stores)),
            *filter(None, [self._seal_report(), self._unrecognised()]),
        ]

    def one_ledger(self, name: LedgerName, label: str) -> list[LedgerReport]:
        # The later generations may hold an erasure of this one's content, so the witnesses are asked of all.
        generations = _by_namespace(self._store.ledgers())[name.namespace]
        self._ask_witnesses([name, *(each for each in generations if each > name)])
        self._checks[name] = check = self._check(name, label)
        self._judge_ending(name, check)
        self._judge_damage(check, opening_of(self._store, name.next()))
        self._settle_erasures()
        self._judge_holds()
        reports = [self._verifier.apply_requirements(check.report)]
        # A damaged seal may be the one that would have shown a cut.
        seals = self._seal_report()
        return [*reports, seals] if seals and not seals.verdict else reports

    def _ask_witnesses(self, names: list[LedgerName]) -> None:
        checkpoints = {str(name): partial(self._store.checkpoints, name) for name in names}
        self._answers = WitnessAnswers(self._verifier.witnesses, {**checkpoints})

    def _named_outside(self, openings: dict[LedgerName, Row]) -> tuple[set[LedgerName], set[str]]:
        """Returns the ledgers that this store is known to have had, and pinned ones that may be another's."""
        verifier = self._verifier
        stores = {str(row.get("store")) for row in openings.values()}
        namespaces = {name.namespace for name in openings}
        trusted = filter(None, map(Origin.parse, verifier.trust.logs if verifier.trust else ()))
        expected = {origin.ledger for origin in trusted if origin.store in stores} | set(self._seals.claims)
        of_other_stores = set()
        witnessed = {
            (each.ledger, each.store) for each in self._answers.statements() if verifier.is_relevant(each)
        }
        for ledger, store in witnessed:
            name = LedgerName.parse(ledger)
            if name and (name.namespace in namespaces or (store and store in stores)):
                expected.add(name)
            elif not verifier.namespaces:
                of_other_stores.add(ledger)
        wanted = verifier.namespaces or ["*"]
        return {name for name in expected if any_matches(wanted, name.namespace)}, of_other_stores

    def _left_out(self, names: set[LedgerName], openings: dict[LedgerName, Row]) -> set[LedgerName]:
        """Returns the generations that had ended by `since`, because a later one had begun by then."""
        since = self._verifier.since
        if since is None:
            return set()
        current: dict[str, int] = defaultdict(int)
        for name, opening in openings.items():
            opened = seconds_at(opening.get("ts"))
            if opened and opened <= since:
                current[name.namespace] = max(name.generation, current[name.namespace])
        ended = (name for name in names if name.generation < current[name.namespace])
        # A ledger's times are only its holder's word, so a witness can overrule them.
        return {name for name in ended if not self._answers.saw_growth_after(str(name), since)}

    def _check(self, name: LedgerName, label: str | None = None, *, with_content: bool = True) -> LedgerCheck:
        store = self._store
        opening = opening_of(store, name)
        source = Source.in_store(store, name)._replace(label=label or str(name))
        if not with_content:
            source = source._replace(content=no_content)
        needs_recovery = store.needs_recovery(name)
        if needs_recovery:
            source = source._replace(ledger=partial(store.intact_part, name))

        check = self._verifier.run(source, self._evidence_about(name, opening))
        if check.report.chain.ok is False and self._verifier.workers > 1 and store.index_fault(name):
            # Workers divide a ledger by its offsets. If a database has false ones, they blame the wrong line.
            check = replace(self._verifier, workers=1).run(source, self._evidence_about(name, opening))
        if needs_recovery:
            check.leave_unchecked("journal_unreplayed")
        if with_content:
            self._judge_searchability(name, check)
        if check.report.is_missing or not (check.report.verdict or exists(store, name)):
            # The ledger may have been retired while it was being checked. Nothing else can be said about it.
            return LedgerCheck(source, Evidence(faults=[MISSING_LEDGER]), strict=self._strict)
        return check

    def _evidence_about(self, name: LedgerName, opening: Row) -> Evidence:
        evidence = self._verifier.witness_evidence(self._answers, str(name), opening)
        evidence.claims += self._seals.claims.get(name, ())
        successor = self._checks.get(name.next())  # It may have come from an archive.
        archived_opening = successor.report.findings.opening if successor else {}
        evidence.add_successor(name, opening_of(self._store, name.next()) or archived_opening)
        return evidence

    def _judge_searchability(self, name: LedgerName, check: LedgerCheck) -> None:
        """Sound rows are not enough if a search would pass over some of them."""
        if check.report.verdict.ok is not False and (fault := self._store.index_fault(name)):
            check.report.faults.append(fault)
        written_with = check.report.findings.opening.get("subject_key")
        # Without a usable key, a search by subject refuses to run.
        with suppress(InvalidInputError, OSError):
            key = written_with and self._store.subject_key()
            if key and key_fingerprint(key) != written_with:
                check.leave_unchecked("subject_key_changed")

    def _judge_ending(self, name: LedgerName, check: LedgerCheck) -> None:
        """A generation that has ended has a successor, although a rotation needs a moment to open that."""
        deadline = time.monotonic() + _ROTATION_SECONDS
        while check.rows.closed_at and not exists(self._store, name.next()):
            if time.monotonic() >= deadline:
                check.leave_unchecked("successor_missing")
                return
            time.sleep(0.02)

    def _judge_damage(self, check: LedgerCheck, next_opening: Row) -> None:
        if next_opening.get("reason") in ("damaged", "missing") and check.report.verdict.ok is not False:
            check.leave_unchecked("damage_seen")

    def _judge_store_ids(self) -> None:
        """A trust file may list several stores, so a signature does not show whose ledger this is."""
        store_ids = {
            name: str(check.report.findings.opening.get("store"))
            for name, check in self._checks.items()
            if check.report.findings.opening
        }
        # A copy without its private part goes on under a new id, in generations that follow the old ones.
        successors = {
            store_ids[name.next()]
            for name, store_id in store_ids.items()
            if store_ids.get(name.next(), store_id) != store_id
        }
        if len(set(store_ids.values()) - successors) > 1:
            for name in store_ids:
                self._checks[name].leave_unchecked("several_stores")

    def _settle_generations(self) -> None:
        """Works from the newest generation back, for retirements, ends of calls, and damage that was seen."""
        # For each namespace, this has each `retired` row, and the doubt about it.
        retirements: dict[str, list[tuple[Row, Doubt | None]]] = defaultdict(list)
        waiting = sorted(self._checks)
        while waiting:
            name = waiting.pop()
            check = self._checks[name]
            excuses = [
                each for each in retirements[name.namespace] if each[0]["generation"] >= name.generation
            ]
            if check.report.is_missing and excuses:
                archived = self._settle_retired(name, check, excuses)
                if archived is None:
                    continue
                check = self._checks[name] = archived
                waiting += self._expect_predecessor(name, check)
            report = check.report
            if report.is_missing and is_left_out_of_restore(self._store, name):
                report.notes.append("The store says that `restore --since` left it out; if so, give --since.")
            # `retire` signs its rows before it removes anything, so an unsigned one excuses nothing.
            retirements[name.namespace] += (
                (row, check.doubt_about(number))
                for number, row in check.rows.retirements.items()
                if number <= report.attestation.signed_through
            )
            if earlier := self._checks.get(LedgerName(name.namespace, name.generation - 1)):
                for call in check.rows.ends_of_earlier_calls:
                    if not earlier.report.findings.unfinished.pop(call, None):
                        earlier.rows.ends_of_earlier_calls.add(call)  # The call began earlier still.
                self._judge_damage(earlier, report.findings.opening)
        self._checks = dict(sorted(self._checks.items()))

    def _settle_retired(
        self, name: LedgerName, missing: LedgerCheck, excuses: list[tuple[Row, Doubt | None]]
    ) -> LedgerCheck | None:
        """Returns the check of an absent generation's archived copy, or else notes its retirement."""
        missing.report.faults.clear()
        for row, doubt in excuses if self._verifier.archives else ():
            is_usable = doubt is None and row["generation"] == name.generation and "archive" in row
            if is_usable and (archived := self._check_in_archive(name, row, missing.report.notes)):
                return archived
        missing.leave_unchecked("retired")
        if all(doubt for _, doubt in excuses):
            missing.leave_unchecked(f"retirement_{excuses[0][1]}")
        return None

    def _check_in_archive(self, name: LedgerName, retired: Row, notes: list[str]) -> LedgerCheck | None:
        """Checks a generation as if it were here. If it cannot be fetched, `notes` is told why."""
        store, disturbances = self._store, Disturbances()
        with ExitStack() as stack:
            try:
                named, size, root = Checkpoint.in_note(str(retired.get("checkpoint")))
                origin = Origin.parse(named)
                if origin is None or origin.ledger != name:
                    raise BadNote("its `retired` row has the checkpoint of another ledger")
                bucket = Bucket(retired["archive"])
                generation = stack.enter_context(downloaded(bucket, origin, disturbances))
            except (BadNote, InvalidInputError, OSError) as error:
                notes.append(f"It was archived, but could not be fetched: {error}.")
                return None
            if not generation.row_count:
                notes.append(f"It was archived in {bucket.url}, which no longer has its first rows.")
                return None
            evidence = self._evidence_about(name, generation.opening)
            evidence.add_claim(Claim(size, root, "the row that retires it"))
            evidence.notes.append(f"It has been retired, and was checked in {bucket.url}.")
            evidence.notes += (f"Warning: {bucket.url} {phrase}." for phrase in disturbances.phrases())
            later_erasures = self._archived_erasures[name.namespace]
            content = partial(generation.content_reader, store, later_erasures)
            source = Source(str(name), generation.rows, generation.checkpoints, content, name)
            # An archive's content can be read only in order, so workers cannot share it.
            check = replace(self._verifier, workers=1).run(source, evidence)
            later_erasures += (row for _, row in generation.erasures)
            return check

    def _expect_predecessor(self, name: LedgerName, check: LedgerCheck) -> list[LedgerName]:
        """Adds the generation before an archived one, unless `since` leaves it out. Returns what is new."""
        earlier = LedgerName(name.namespace, name.generation - 1)
        if not earlier.generation or earlier in self._checks:
            return []
        if self._left_out({earlier}, {name: check.report.findings.opening}):
            check.report.notes.append(_LEFT_OUT)
            return []
        self._checks[earlier] = self._check(earlier)
        return [earlier]

    def _generations(self) -> dict[str, list[LedgerName]]:
        """Returns each namespace's generations, including those that were found only in an archive."""
        return _by_namespace(list({*self._store.ledgers(), *self._checks}))

    def _settle_erasures(self) -> None:
        """Content counts as erased only if a later row of its namespace says so, and that row was checked."""
        generations = self._generations()
        for name, check in reversed(self._checks.items()):
            own_and_later = [each for each in generations[name.namespace] if each >= name]
            self._settle_absent_content(name, check, own_and_later)
        for _, plan in unfinished_erasures(self._store):
            newest = self._store.newest(plan.namespace)
            if newest in self._checks:
                self._checks[newest].leave_unchecked("erasure_unfinished")

    def _settle_absent_content(
        self, name: LedgerName, check: LedgerCheck, generations: list[LedgerName]
    ) -> None:
        found = check.report.findings
        waiting = dict(check.rows.claimed_as_erased)
        for generation, eraser in self._checks_that_may_erase(generations, while_any=waiting):
            is_own = generation == name
            soundness = True if eraser is check else eraser.report.verdict.ok
            if soundness is False:
                continue
            for key in waiting.keys() & eraser.rows.erasures.keys():
                number, line = eraser.rows.erasures[key]
                if is_own and line <= waiting[key].last_line:
                    continue
                del waiting[key]
                if doubt := eraser.doubt_about(number):
                    check.leave_unchecked(f"erasure_{doubt}")
                elif not (soundness or is_own):
                    check.leave_unchecked("erasure_in_doubt")
        for absent in waiting.values():
            found.content.update({"erased": -absent.count, "missing": absent.count})
            found.first_missing = min(absent.first_line, found.first_missing or absent.first_line)
        if waiting:
            check.report_missing_content()

    def _checks_that_may_erase(
        self, generations: list[LedgerName], while_any: Collection[str]
    ) -> Iterator[tuple[LedgerName, LedgerCheck]]:
        """Yields the checks that have been done, and then a fresh one of each generation, while needed.

        A fresh check is needed if the `erased` row lies in a generation that the user did not ask for, or if
        it was written while this verification ran.
        """
        for name in generations:
            if while_any and name in self._checks:
                yield name, self._checks[name]
        for name in generations:
            if while_any:
                yield name, self._recheck(name)

    def _recheck(self, name: LedgerName) -> LedgerCheck:
        if name not in self._rechecks:
            self._rechecks[name] = self._check(name, with_content=False)
        return self._rechecks[name]

    def _judge_holds(self) -> None:
        """A removal that the ledger records is still a fault if a hold or the least period forbade it."""
        removing = {
            name.namespace
            for name, check in self._checks.items()
            if check.report.findings.erasures or check.rows.retirements
        }
        generations = self._generations() if removing else {}
        for namespace in removing:
            rows = (row for name in generations[namespace] for row in self._retention_rows(name))
            for name, breach in breaches(self._store, rows):
                self._checks[name].report.faults.append(breach)

    def _retention_rows(self, name: LedgerName) -> Iterator[tuple[LedgerName, int, Row]]:
        if name in self._checks:
            return ((name, line, row) for line, row in self._checks[name].rows.retention_rows)
        # A hold counts even if its generation was left out.
        return ((name, 0, row) for row in rows_that_keep(self._store, name))

    def _seal_report(self) -> LedgerReport | None:
        for check in self._checks.values():
            self._seals.expect(check.rows.sealed_days)
        return self._seals.report

    def _not_in_store(self, ledger: str) -> LedgerReport:
        report = LedgerReport(ledger, VerifyResult(ok=None))
        report.leave_unchecked("not_in_store", strict=self._strict)
        return report

    def _unrecognised(self) -> LedgerReport | None:
        found = self._store.unrecognised()
        if not found:
            return None
        report = LedgerReport(OTHER_FILES, VerifyResult(ok=True))
        report.leave_unchecked("unrecognised", strict=self._strict)
        report.notes += (f"Not understood: {each}." for each in found[:_MOST_UNRECOGNISED_NAMED])
        if len(found) > _MOST_UNRECOGNISED_NAMED:
            report.notes.append(f"There are {len(found) - _MOST_UNRECOGNISED_NAMED:,} more.")
        return report


def _by_namespace(names: list[LedgerName]) -> dict[str, list[LedgerName]]:
    generations = defaultdict(list)
    for name in sorted(names):
        generations[name.namespace].append(name)
    return generations
