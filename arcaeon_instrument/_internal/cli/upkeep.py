"""`seal` and `erase`: the two commands that close a store's days and remove its content."""

import re
import time

import click
import msgspec

from arcaeon_instrument._internal.adapters.receiver.intake import erase_from_inbox
from arcaeon_instrument._internal.cli.output import (
    FAILED,
    complain,
    counted,
    json_option,
    print_json,
    say,
    store_option,
    warn,
)
from arcaeon_instrument._internal.ledger.entries import subject_in_envelope
from arcaeon_instrument._internal.masking import BUILT_IN, Masker, envelope_data
from arcaeon_instrument._internal.proof import sealing
from arcaeon_instrument._internal.proof.anchors import Anchors
from arcaeon_instrument._internal.proof.day_files import Listed, day_of
from arcaeon_instrument._internal.reading import ErasurePlan, ledgers_of
from arcaeon_instrument._internal.retention.erase import (
    Selection,
    call_and_its_pauses,
    carry_out,
    finish_erasures,
    plans_for,
)
from arcaeon_instrument._internal.search.times import seconds_in
from arcaeon_instrument._internal.store.opening import open_store


@click.command()
@click.option(
    "--calendar",
    "calendars",
    multiple=True,
    envvar="ARCAEON_CALENDARS",
    metavar="URL",
    help="An OpenTimestamps calendar.",
)
@click.option("--tsa", envvar="ARCAEON_TSA", metavar="URL", help="An RFC 3161 timestamp authority.")
@click.option(
    "--abandon", multiple=True, metavar="RUN", help="Write off an open run whose owner may be alive."
)
@store_option
@json_option
def seal(
    calendars: tuple[str, ...], tsa: str | None, abandon: tuple[str, ...], store: str | None, as_json: bool
) -> int:
    """Seal every finished UTC day, write off killed runs, and stamp or upgrade anchors."""
    opened, anchors = open_store(store), Anchors(calendars, tsa)
    ledgers_of(opened)  # This refuses a store that has no ledger.
    sealed = sealing.seal(opened, abandon)
    index, failures = anchors.bring_up_to_date(opened)
    if as_json:
        print_json(
            {
                "sealed": [day.date for day in sealed.days],
                "written_off": sealed.written_off,
                "open_runs": [each.run for each in sealed.still_open],
                "days": msgspec.to_builtins(list(index.values())),
            }
        )
    else:
        for run_id, status in sealed.written_off.items():
            say(f"The run {run_id} is recorded as {status}.")
        for each in sealed.still_open:
            say(f"The run {each.run} of {each.agent} is still open.")
        if index and not sealed.days:
            say("No new day is due.")
        for date in [day.date for day in sealed.days] or list(index)[-1:]:
            say(_described(index[date]))
        if not index:
            say("No day has finished since the store was made.")
    for failure in failures:
        complain(failure)
    return FAILED if failures else 0


def _described(day: Listed) -> str:
    text = f"{day.date} is sealed, with {counted(day.n_runs, 'run')}"
    text += f" ({day.late_runs:,} late)." if day.late_runs else "."
    for name, anchor in (("OpenTimestamps", day.ots), ("RFC 3161", day.tsr)):
        if anchor:
            text += f" {name}: {anchor.status}{', late' if anchor.late else ''}."
    return text if day.ots or day.tsr else f"{text} No anchor was asked for."


@click.command()
@click.option("--subject", metavar="ID", help="Every call that concerns this subject.")
@click.option("--call", metavar="ID", help="This call.")
@click.option("--older-than", metavar="AGE", help="Every whole UTC day that is older, as in 365d.")
@click.option("--reason", help="Why. It is kept with the `erased` row.")
@click.option("--dry-run", is_flag=True, help="Only say what would be erased.")
@click.option("--namespace", help="Only there.")
@store_option
@json_option
def erase(
    subject: str | None,
    call: str | None,
    older_than: str | None,
    reason: str | None,
    dry_run: bool,
    namespace: str | None,
    store: str | None,
    as_json: bool,
) -> None:
    """Remove content for good. The ledger and every proof still verify."""
    given = [each for each in (subject, call, older_than) if each is not None]
    if len(given) != 1 or not given[0]:
        raise click.UsageError("give one of --subject, --call and --older-than")
    if not (dry_run or (reason or "").strip()):
        raise click.UsageError("say why, with --reason")
    opened = open_store(store)
    before_day = day_of(max(0, time.time() - seconds_in(older_than))) if older_than else None
    namespaces = [namespace] if namespace else []
    calls = call_and_its_pauses(opened, call, namespaces) if call else []
    selection = Selection([subject] if subject else [], calls, before_day, namespaces)
    if not dry_run:
        opened.require_original()
        finish_erasures(opened)
        if subject:
            erase_from_inbox(opened, [subject], namespace)
    plans = plans_for(opened, selection)
    if not dry_run:
        why = _without_subject(reason or "", subject) if subject else reason
        for plan in plans:
            plan.reason = envelope_data({"reason": why}, Masker(BUILT_IN), content=True)
        carry_out(opened, plans)
        opened.erase_leftovers([subject_in_envelope(subject)] if subject else [])
    _print_plans(plans, dry_run=dry_run, as_json=as_json)


def _print_plans(plans: list[ErasurePlan], *, dry_run: bool, as_json: bool) -> None:
    unfinished = sum(plan.unfinished for plan in plans)
    totals = {
        "calls": sum(plan.calls for plan in plans),
        "envelopes": sum(len(plan.places) for plan in plans),
        "days": sorted({day for plan in plans for day in plan.days}),
        "namespaces": [plan.namespace for plan in plans],
        "unfinished": unfinished,
    }
    if as_json:
        print_json({"dry_run": dry_run, **totals})
    elif not plans:
        say("No such content is stored.")
    else:
        for plan in plans:
            if plan.days:
                what = f"{counted(len(plan.days), 'day')}, from {plan.days[0]} through {plan.days[-1]}"
            else:
                what = f"{counted(plan.calls, 'call')} ({counted(len(plan.places), 'envelope')})"
            say(f"{plan.namespace}: {'would erase' if dry_run else 'erased'} the content of {what}.")
        say("The rows remain: pseudonyms, tool names, times, statuses, principals and ids.")
    if unfinished:
        warn(
            f"{counted(unfinished, 'call')} had not ended. If one is still running, erase again once it has."
        )


def _without_subject(reason: str, subject: str) -> str:
    """Takes the subject's id out of the reason, which is kept. The id counts only as a word of its own."""
    return re.sub(rf"(?i)(?<![^\W_]){re.escape(subject)}(?![^\W_])", "[subject]", reason)
