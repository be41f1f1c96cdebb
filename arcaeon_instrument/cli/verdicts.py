"""Verdicts in plain sentences."""

from collections.abc import Iterator
from datetime import timedelta
from itertools import islice

from arcaeon_instrument.audit.report import BOUNDS, LedgerReport
from arcaeon_instrument.audit.seals import DAYS
from arcaeon_instrument.cli.output import counted, say

_MOST_NAMED = 5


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
        and not report.custody.truncation_ruled_out_through
        for report in reports
    ):
        say("Truncation is not ruled out: whoever holds a ledger can cut it and its checkpoints together.")
        say("Only asking a witness shows that (--witness).")


def _headline(report: LedgerReport) -> tuple[str, str]:
    verdict = report.verdict
    size = counted(verdict.rows, "row")
    if report.findings.calls:
        size += f", {counted(report.findings.calls, 'call')}"
    if report.name == DAYS and verdict.ok is not False:
        return (
            (f"{DAYS}: verified.", "green") if verdict.ok else (f"{DAYS}: verified only in part.", "yellow")
        )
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
    if (reason := found.opening.get("reason")) not in (None, "rotated"):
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
    custody = report.custody
    if custody.signed_by is None:
        yield "Not signed: there is no checkpoint of it here, so any writer could have remade it."
        return
    source = (
        "is in the trust policy"
        if custody.key_is == "given"
        else "was found beside the ledger, not given by --trust"
    )
    yield f"Signed through row {custody.signed_through:,} by {'+'.join(custody.signed_by.split('+')[:2])}."
    yield f"That key {source}."
    if later := report.chain.rows - custody.signed_through:
        yield f"Not signed by it yet: {counted(later, 'row')}."


def _witnessing(report: LedgerReport) -> Iterator[str]:
    custody = report.custody
    if custody.witnessed_through:
        asked = custody.truncation_ruled_out_through
        how = (
            f"asked just now, so nothing up to row {asked:,} was cut"
            if asked
            else "going by stored cosignatures"
        )
        yield f"Witnessed through row {custody.witnessed_through:,} by {', '.join(custody.witnesses)}, {how}."
        if later := report.chain.rows - custody.witnessed_through:
            yield f"Not witnessed yet: {counted(later, 'row')}."
        if custody.longest_gap_seconds is not None:
            gap = timedelta(seconds=round(custody.longest_gap_seconds))
            yield f"The longest gap between witnessings was {gap}."
    elif custody.unchecked_cosigners:
        yield f"Cosignatures by {', '.join(custody.unchecked_cosigners)} were not checked; give --trust."


def _content(report: LedgerReport) -> Iterator[str]:
    sentences = {
        "intact": "Content: {} checked and intact.",
        "altered": "Content: {} altered.",
        "missing": f"Content: {{}} missing, the first on line {report.findings.first_missing}.",
        "lost": "Content: {} recorded as lost in a crash.",
        "erased": "Content: {} erased, as the ledger records.",
        "not_given": "Content: {} not checked, since this reader is not given it.",
    }
    for state, sentence in sentences.items():
        if number := report.findings.content[state]:
            yield sentence.format(counted(number, "envelope"))
