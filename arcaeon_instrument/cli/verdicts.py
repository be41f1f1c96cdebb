"""Verdicts in plain sentences."""

from collections.abc import Iterator
from itertools import islice

from arcaeon_instrument.audit.report import LedgerReport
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
        say(f"{len(reports)} ledgers: {verdicts.count(True)} verified, {bounded} in part, {broken} broken.")
    if any(ok is not False for ok in verdicts):
        say("Truncation is not ruled out: a chain cannot show that its end was cut, or that it was remade.")


def _headline(report: LedgerReport) -> tuple[str, str]:
    verdict = report.verdict
    size = counted(verdict.rows, "row")
    if report.findings.calls:
        size += f", {counted(report.findings.calls, 'call')}"
    if verdict.ok:
        return f"{report.name}: verified. {size}.", "green"
    if verdict.ok is False:
        first = str(verdict.first_break)
        where = f"BROKEN at {first}" if first.startswith("line ") else f"BROKEN: {first}"
        return f"{report.name}: {where}.", "red"
    if verdict.verified_scope == "empty":
        return f"{report.name}: empty, so there is nothing to verify.", "yellow"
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
    if reason := found.opening.get("reason"):
        yield f"It was started because the generation before it was {reason}."
    yield from _content(report)
    for call in islice(found.unfinished.values(), _MOST_NAMED):
        yield f"Unfinished: {call.tool} (line {call.line}) started, and has no recorded end."
    if len(found.unfinished) > _MOST_NAMED:
        yield f"{counted(len(found.unfinished), 'call')} are unfinished; see `log --status unfinished`."
    if found.gaps:
        yield f"{counted(found.gaps, 'gap')}: {counted(found.calls_in_gaps, 'call')} went unrecorded."
    if found.torn_tails:
        yield f"{counted(found.torn_tails, 'torn line')} set aside after a crash."


def _content(report: LedgerReport) -> Iterator[str]:
    sentences = {
        "intact": "Content: {} checked and intact.",
        "altered": "Content: {} altered.",
        "missing": f"Content: {{}} missing, the first on line {report.findings.first_missing}.",
        "lost": "Content: {} recorded as lost in a crash.",
        "not_given": "Content: {} not checked, since the store's private folder is not here.",
    }
    for state, sentence in sentences.items():
        if number := report.findings.content[state]:
            yield sentence.format(counted(number, "envelope"))
