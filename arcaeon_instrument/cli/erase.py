"""`erase`."""

import re
import time

import click

from arcaeon_instrument.adapters.received.scrubbing import scrub_inbox
from arcaeon_instrument.audit.erasure import (
    Selection,
    carry_out,
    finish_erasures,
    marks_of,
    plans_for,
    pseudonym_in,
)
from arcaeon_instrument.audit.search import call_and_its_pauses
from arcaeon_instrument.audit.times import seconds_in
from arcaeon_instrument.cli.output import counted, json_option, print_json, say, store_option, warn
from arcaeon_instrument.masking import BUILT_IN, Masker, envelope_data
from arcaeon_instrument.proof.days.gathering import day_of
from arcaeon_instrument.store.opening import open_store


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
    if len(given := [each for each in (subject, call, older_than) if each is not None]) != 1 or not given[0]:
        raise click.UsageError("give one of --subject, --call and --older-than")
    if not (dry_run or (reason or "").strip()):
        raise click.UsageError("say why, with --reason")
    opened = open_store(store)
    before_day = day_of(max(0, time.time() - seconds_in(older_than))) if older_than else None
    selection = Selection(
        subject, call_and_its_pauses(opened, call, namespace) if call else [], before_day, namespace
    )
    if not dry_run:
        opened.require_original()
        finish_erasures(opened)
        if subject:
            scrub_inbox(opened, subject, pseudonym_in(opened, subject), namespace)
    plans = plans_for(opened, selection)
    if not dry_run:
        why = _without_subject(reason or "", subject) if subject else reason
        for plan in plans:
            plan.reason = envelope_data({"reason": why}, Masker(BUILT_IN), content=True)
        carry_out(opened, plans)
        opened.erase_leftovers(marks_of(subject, None))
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
            what = (
                f"{counted(len(plan.days), 'day')}, from {plan.days[0]} through {plan.days[-1]}"
                if plan.days
                else f"{counted(plan.calls, 'call')} ({counted(len(plan.places), 'envelope')})"
            )
            say(f"{plan.namespace}: {'would erase' if dry_run else 'erased'} the content of {what}.")
        say("The rows remain: pseudonyms, tool names, times, statuses, principals and ids.")
    if unfinished:
        warn(
            f"{counted(unfinished, 'call')} had not ended. If one is still running, erase again once it has."
        )


def _without_subject(reason: str, subject: str) -> str:
    """The reason is kept, so the id is taken out of it wherever no letter or digit adjoins it."""
    return re.sub(rf"(?i)(?<![^\W_]){re.escape(subject)}(?![^\W_])", "[subject]", reason)
