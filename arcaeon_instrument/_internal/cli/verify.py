"""`verify`, and its verdicts in plain sentences."""

import sys
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict
from datetime import UTC, timedelta
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import click

from arcaeon_instrument._internal.cli.output import (
    counted,
    exit_code,
    json_option,
    print_json,
    printable,
    say,
    store_option,
    trust_option,
    usable_cores,
)
from arcaeon_instrument._internal.ledger.chain import VerifyResult
from arcaeon_instrument._internal.reading import NO_CONTENT_KEY
from arcaeon_instrument._internal.store.opening import is_url, open_store
from arcaeon_instrument._internal.verify.results import (
    BOUNDS,
    DAYS,
    OTHER_FILES,
    LedgerReport,
    combined,
    worst,
)
from arcaeon_instrument._internal.verify.store import Verifier
from arcaeon_instrument._internal.verifying import verifier_for
from arcaeon_instrument.errors import InvalidInputError

if TYPE_CHECKING:
    from arcaeon_instrument._internal.search.replay import Judged, Replay

# Work that takes less time than this shows no progress.
QUIET_SECONDS = 1.0
_TERMINAL_SECONDS, _LOG_SECONDS = 0.2, 5.0
_MOST_NAMED = 5
_MOST_DOUBTS_NAMED = 10


@click.command()
@click.argument("paths", nargs=-1, type=click.Path(path_type=Path, readable=False))
@store_option
@click.option(
    "--namespace",
    "namespaces",
    multiple=True,
    metavar="NAME",
    help="Only this one. For a file outside a store, the name that it is pinned under.",
)
@trust_option
@click.option(
    "--witness",
    "named",
    multiple=True,
    metavar="WHERE",
    help="Ask a server's URL, an s3:// URL, a .jsonl pin file, or the witnesses in a trust file.",
)
@click.option(
    "--since", metavar="TIME", help="Leave out generations that had ended by then (ISO 8601; UTC by default)."
)
@click.option(
    "--require",
    metavar="signed,witnessed,complete",
    multiple=True,
    help="Fail unless every ledger is all of these.",
)
@click.option("--strict", is_flag=True, help="Count anything that cannot be checked as a break.")
@click.option("--no-archives", is_flag=True, help="Do not download retired generations to check them.")
@click.option(
    "--replay",
    is_flag=False,
    flag_value="",
    metavar="[POLICY]",
    help="Judge every call again: under this policy, or else the one in force at its time.",
)
@json_option
def verify(
    paths: tuple[Path, ...],
    store: str | None,
    namespaces: tuple[str, ...],
    trust: Path | None,
    named: tuple[str, ...],
    since: str | None,
    require: tuple[str, ...],
    strict: bool,
    no_archives: bool,
    replay: str | None,
    as_json: bool,
) -> int:
    """Check ledger files or stores. With no PATHS, check the store."""
    if any(is_url(str(path)) for path in paths):
        raise click.UsageError("give a database as --store")
    verifier = verifier_for(trust, named, namespaces, since, require, strict=strict, archives=not no_archives)
    verifier.workers = usable_cores()
    with closing(ProgressLine()) as progress:
        verifier.progress = progress
        reports = [report for path in paths for report in _reports_on(verifier, path)]
        # Files of one store each bring the same report on its seals, which is shown once.
        reports = [each for at, each in enumerate(reports) if each.name != DAYS or each not in reports[:at]]
        if store or not paths:
            reports += verifier.store(open_store(store))
    total = combined(reports)
    said = {**asdict(total), "ledgers": [report.as_json() for report in reports]}
    if not as_json:
        print_reports(reports)
    if replay is not None:
        from arcaeon_instrument._internal.search.replay import (
            replay_in,  # The policy engine is slow to import.
        )

        replayed = replay_in([*paths, *([store] if store or not paths else [])], namespaces, replay)
        said |= {"ok": worst([total.ok, replayed.ok]), "replay": replayed.as_json()}
        if not as_json:
            _print_replay(replayed)
    if as_json:
        print_json(said)
    return exit_code(said["ok"])


def _reports_on(verifier: Verifier, path: Path) -> list[LedgerReport]:
    try:
        return verifier.path(path)
    except (InvalidInputError, OSError) as error:  # The other paths are still checked.
        return [LedgerReport(str(path), VerifyResult(ok=False), faults=[str(error)])]


class ProgressLine:
    """Shows progress on standard error. It rewrites one line on a terminal, and adds lines to a log."""

    def __init__(self) -> None:
        self._on_terminal = sys.stderr.isatty()
        self._due = time.monotonic() + QUIET_SECONDS
        self._shown = False

    def __call__(self, name: str, done: int, total: int) -> None:
        now = time.monotonic()
        if now >= self._due:
            self._due = now + (_TERMINAL_SECONDS if self._on_terminal else _LOG_SECONDS)
            self._shown = True
            text = (
                f"Checking {printable(name)[-40:]}: {done * 100 // max(total, 1)}% of {total / 1e6:,.0f} MB"
            )
            sys.stderr.write(f"\r{text}\x1b[K" if self._on_terminal else f"{text}\n")
            sys.stderr.flush()

    def close(self) -> None:
        if self._shown and self._on_terminal:
            sys.stderr.write("\r\x1b[K")
            sys.stderr.flush()


def print_reports(reports: list[LedgerReport]) -> None:
    for report in reports:
        say(*_headline(report))
        for sentence in _details(report):
            say(f"  {sentence}")
    verdicts = [report.verdict.ok for report in reports]
    if len(reports) > 1:
        broken, bounded = verdicts.count(False), verdicts.count(None)
        say(f"{len(reports)} checked: {verdicts.count(True)} verified, {bounded} in part, {broken} broken.")
    if any(
        report.verdict.ok is not False
        and report.chain.rows
        and not report.attestation.truncation_ruled_out_through
        for report in reports
    ):
        say("Truncation is not ruled out: whoever holds a ledger can cut it and its checkpoints together.")
        say("Only asking a witness shows that (--witness).")


def _headline(report: LedgerReport) -> tuple[str, str]:
    """Returns a report's first line, and its colour."""
    verdict = report.verdict
    size = counted(verdict.rows, "row")
    if report.findings.calls:
        size += f", {counted(report.findings.calls, 'call')}"
    if report.name == OTHER_FILES and verdict.ok is None:
        return f"{OTHER_FILES}: not understood, so not checked.", "yellow"
    if report.name == DAYS and verdict.ok is None:
        return f"{DAYS}: verified only in part.", "yellow"
    if report.name == DAYS and verdict.ok:
        return f"{DAYS}: verified.", "green"
    if verdict.ok:
        return f"{report.name}: verified. {size}.", "green"
    if verdict.ok is False:
        first = str(verdict.first_break)
        where = f"BROKEN at {first}" if first.startswith("line ") else f"BROKEN: {first}"
        return f"{report.name}: {where}.", "red"
    if verdict.verified_scope == "empty":
        return f"{report.name}: empty, so there is nothing to verify.", "yellow"
    if not verdict.rows and "torn_tail" not in verdict.verified_scope:
        return f"{report.name}: not here, so not checked.", "yellow"
    return f"{report.name}: verified only in part. {size}.", "yellow"


def _details(report: LedgerReport) -> Iterator[str]:
    verdict, found = report.verdict, report.findings
    if verdict.breaks > 1:
        yield f"{counted(verdict.breaks, 'break')} in all."
    yield from (f"Also: {fault}." for fault in report.faults if fault != verdict.first_break)
    if "prechain_skipped" in report.bounds:
        yield f"Not checked: {counted(verdict.prechain, 'row')} from before the chain began."
    yield from (f"{declared[0].upper()}{declared[1:]}." for declared in verdict.declared)
    if "torn_tail" in report.bounds:
        yield "Not checked: the last line is torn, as by a crash. The next append sets it aside."
    yield from (f"Note: {BOUNDS[bound]}." for bound in report.bounds if bound in BOUNDS)
    yield from report.notes
    reason = found.opening.get("reason")
    if reason not in (None, "rotated"):
        yield f"It was started because the generation before it was {reason}."
    yield from (f"Generation {number} was broken when it was retired." for number in found.retired_broken)
    if found.opening and found.opening.get("subject_key", "") is None:
        yield "It was begun without ARCAEON_SUBJECT_KEY; calls from hosts that lack it have no subject."
    if verdict.ok is not False and found.opening:
        yield from _signing(report)
    if verdict.ok is not False:
        yield from _witnessing(report)
    yield from _content(report)
    for call in islice(found.unfinished.values(), _MOST_NAMED):
        yield f"Unfinished: {call.tool} (line {call.line}) started, and has no recorded end."
    if len(found.unfinished) > _MOST_NAMED:
        yield f"{counted(len(found.unfinished), 'call')} are unfinished; see `log --status unfinished`."
    if found.erasures and not found.content["erased"]:
        yield f"It records {counted(found.erasures, 'erasure')}."
    if found.gaps:
        known = f"{counted(found.calls_in_gaps, 'call')}{' or more' if found.has_open_gap else ''}"
        yield f"{counted(found.gaps, 'gap')}: {known} went unrecorded."
    if found.torn_tails:
        yield f"{counted(found.torn_tails, 'torn line')} set aside after a crash."


def _signing(report: LedgerReport) -> Iterator[str]:
    attestation = report.attestation
    if attestation.signed_by is None:
        if "unsigned" not in report.bounds:
            yield "Not signed: there is no checkpoint of it here, so any writer could have remade it."
        return
    source = (
        "is in the trust file"
        if attestation.key_is == "given"
        else "was found beside the ledger, not given by --trust"
    )
    name_and_id = "+".join(attestation.signed_by.split("+")[:2])
    yield f"Signed through row {attestation.signed_through:,} by {name_and_id}."
    yield f"That key {source}."
    if later := report.chain.rows - attestation.signed_through:
        yield f"Not signed by it yet: {counted(later, 'row')}."


def _witnessing(report: LedgerReport) -> Iterator[str]:
    attestation = report.attestation
    if attestation.witnessed_through:
        asked = attestation.truncation_ruled_out_through
        how = (
            f"asked just now, so nothing up to row {asked:,} was cut"
            if asked
            else "going by stored cosignatures"
        )
        names = ", ".join(attestation.witnesses)
        yield f"Witnessed through row {attestation.witnessed_through:,} by {names}, {how}."
        if report.unwitnessed_rows:
            yield f"Not witnessed yet: {counted(report.unwitnessed_rows, 'row')}."
        if attestation.longest_gap_seconds is not None:
            gap = timedelta(seconds=round(attestation.longest_gap_seconds))
            yield f"The longest that a row waited for a witness was {gap}."
    elif attestation.unchecked_cosigners:
        yield f"Cosignatures by {', '.join(attestation.unchecked_cosigners)} were not checked; give --trust."


def _content(report: LedgerReport) -> Iterator[str]:
    sentences = {
        "intact": "Content: {} checked and intact.",
        "altered": "Content: {} altered.",
        "missing": f"Content: {{}} missing, the first on line {report.findings.first_missing}.",
        "lost": "Content: {} recorded as lost in a crash.",
        "erased": "Content: {} erased, as the ledger records.",
        "not_given": "Content: {} not checked, since this reader is not given it.",
        "encrypted": f"Content: {{}} not checked, since {NO_CONTENT_KEY}.",
    }
    for state, sentence in sentences.items():
        if number := report.findings.content[state]:
            yield sentence.format(counted(number, "envelope"))


def _print_replay(result: "Replay") -> None:
    for judged in result.violations:
        say(f"Violation: {_described(judged)}", "red")
    for judged in result.cannot_tell[:_MOST_DOUBTS_NAMED]:
        say(f"Cannot tell: {_described(judged)}", "yellow")
    counts = result.counts
    say(
        f"Replayed: {counts['allowed']:,} allowed, {counted(counts['violation'], 'violation')}, "
        f"{counts['cannot_tell']:,} cannot tell, {counts['stopped']:,} never ran."
    )


def _described(judged: "Judged") -> str:
    from arcaeon_instrument._internal.cli import tables  # It is slow to import.

    rule = f" (rule {judged.rule!r})" if judged.rule else ""
    when = f"{tables.moment(judged.started, UTC)} UTC"
    return f"{judged.tool} by {judged.principal}, call {judged.call[:12]} at {when}: {judged.why}{rule}."
