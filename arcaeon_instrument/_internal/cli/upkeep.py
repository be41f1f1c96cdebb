"""`seal` and `erase`: the two commands that close a store's days and remove its content."""

import time
from collections.abc import Iterator, Sequence
from itertools import groupby

import click
import msgspec

from arcaeon_instrument._internal.adapters.receiver.intake import erase_from_inbox, namespaces_in_inbox
from arcaeon_instrument._internal.cli.output import (
    BOUNDED,
    FAILED,
    all_namespaces_option,
    by_option,
    complain,
    counted,
    json_option,
    namespace_option,
    print_json,
    refuse_several_namespaces,
    say,
    store_option,
    warn,
)
from arcaeon_instrument._internal.holds import StoreRules
from arcaeon_instrument._internal.ledger.clock import seconds_in
from arcaeon_instrument._internal.ledger.entries import subject_in_envelope
from arcaeon_instrument._internal.proof import sealing
from arcaeon_instrument._internal.proof.anchors import Anchors
from arcaeon_instrument._internal.proof.day_files import Listed, day_of
from arcaeon_instrument._internal.reading import ErasurePlan, ledgers_of, pseudonym_in
from arcaeon_instrument._internal.retention.erase import (
    LeftCall,
    Selection,
    call_and_its_pauses,
    calls_left_beside,
    carry_out,
    finish_erasures,
    plans_for,
    stored_reason,
)
from arcaeon_instrument._internal.store.opening import open_store
from arcaeon_instrument._internal.store.protocol import Store
from arcaeon_instrument.errors import InvalidInputError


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
@click.option(
    "--subject", "subjects", multiple=True, metavar="ID", help="Every call that concerns this subject."
)
@click.option("--call", "calls", multiple=True, metavar="ID", help="This call.")
@click.option("--older-than", metavar="AGE", help="Every whole UTC day that is older, as in 365d.")
@click.option("--reason", help="Why. It is kept with the `erased` row.")
@click.option("--dry-run", is_flag=True, help="Only say what would be erased.")
@namespace_option
@all_namespaces_option
@by_option
@store_option
@json_option
def erase(
    subjects: tuple[str, ...],
    calls: tuple[str, ...],
    older_than: str | None,
    reason: str | None,
    dry_run: bool,
    namespaces: tuple[str, ...],
    all_namespaces: bool,
    by: str,
    store: str | None,
    as_json: bool,
) -> int:
    """Remove content for good. The ledger and every proof still verify.

    Repeat --subject or --call to erase several. An id is taken exactly as it is typed.
    """
    if sum(map(bool, (subjects, calls, older_than))) != 1 or not all((*subjects, *calls)):
        raise click.UsageError("give one of --subject, --call and --older-than")
    if not (dry_run or (reason or "").strip()):
        raise click.UsageError("say why, with --reason")
    opened = open_store(store)
    before_day = day_of(max(0, time.time() - seconds_in(older_than))) if older_than else None
    whole_ids = [each for call in calls for each in call_and_its_pauses(opened, call, namespaces)]
    selection = Selection(subjects, whole_ids, before_day, namespaces)
    if not dry_run:
        opened.require_original()
        finish_erasures(opened)
    kept: list[str] = []
    plans = plans_for(opened, selection, kept)
    if subjects:
        # Even looking into the inbox takes its lock, and a dry run writes nothing.
        waiting = set() if dry_run else namespaces_in_inbox(opened, subjects, namespaces)
        _refuse_wildcards(opened, subjects, plans)
        if not all_namespaces:
            refuse_several_namespaces({*waiting, *(plan.namespace for plan in plans)}, namespaces)
        if waiting:
            kept += _erase_waiting_spans(opened, subjects, waiting)
            plans = plans_for(opened, selection)  # The receiver may have recorded those spans meanwhile.
    if not dry_run:
        for plan in plans:
            plan.reason = stored_reason(reason or "", subjects)
            plan.by = by
        plans = carry_out(opened, plans)
        opened.erase_leftovers(list(map(subject_in_envelope, subjects)))
    left = calls_left_beside(opened, selection) if subjects else []
    _print_plans(plans, left, kept, dry_run=dry_run, as_json=as_json)
    # A scheduled sweep that leaves held calls has done its job. A subject's request has not been met in full.
    return BOUNDED if kept and subjects else 0


def _erase_waiting_spans(store: Store, subjects: Sequence[str], namespaces: set[str]) -> Iterator[str]:
    """Erases the subjects from the receiver's inbox, and yields a sentence about what a hold keeps there."""
    rules = StoreRules(store)
    for namespace in sorted(namespaces):
        if hold := rules.of(namespace).hold_on_everything:
            raise InvalidInputError(f"nothing was erased, because {namespace} is under {hold}")
    for namespace in sorted(namespaces):
        if staying := erase_from_inbox(store, subjects, namespace, rules.of(namespace).by_pseudonym):
            yield f"{namespace}: waiting spans that stay, because of a legal hold: {staying:,}."


def _refuse_wildcards(store: Store, subjects: Sequence[str], plans: list[ErasurePlan]) -> None:
    """Raises if a subject looks like a pattern and is nobody's id, so that it does not pass as erased."""
    found = {plan.pseudonym for plan in plans}
    for subject in subjects:
        if "*" in subject and pseudonym_in(store, subject) not in found:
            raise click.UsageError(
                f"no stored call has the subject {subject!r}. An erasure cannot be undone, so it takes no "
                "wildcard. List the subjects with `log --subject`, and repeat --subject for each."
            )


def _print_plans(
    plans: list[ErasurePlan], left: list[LeftCall], kept: list[str], *, dry_run: bool, as_json: bool
) -> None:
    unfinished = sum(plan.unfinished for plan in plans)
    shared = sum(plan.under_shared_keys for plan in plans)
    unencrypted = sum(plan.unencrypted for plan in plans)
    totals = {
        "calls": sum(plan.calls for plan in plans),
        "envelopes": sum(len(plan.places) for plan in plans),
        "days": sorted({day for plan in plans for day in plan.days}),
        "namespaces": list(dict.fromkeys(plan.namespace for plan in plans)),
        "keys": sum(len(keys) for plan in plans for keys in plan.keys.values()),
        "under_shared_keys": shared,
        "unencrypted": unencrypted,
        "unfinished": unfinished,
        "kept": kept,
        "related_without_subject": [each._asdict() for each in left],
    }
    if as_json:
        print_json({"dry_run": dry_run, **totals})
    elif not plans:
        say("Nothing can be erased." if kept else "No such content is stored.")
    else:
        for namespace, of_namespace in groupby(plans, lambda plan: plan.namespace):
            what = _what_is_in(list(of_namespace))
            say(f"{namespace}: {'would erase' if dry_run else 'erased'} the content of {what}.")
        say("The rows remain: pseudonyms, tool names, times, statuses, principals and ids.")
        if shared:
            say(
                f"Copies of {counted(shared, 'envelope')}, such as backups, stay readable, because other "
                "calls need the same data key."
            )
        if unencrypted:
            say(
                f"Copies of {counted(unencrypted, 'envelope')}, such as backups, stay readable, because that "
                "content was stored without encryption."
            )
    for sentence in [] if as_json else kept:
        say(sentence)
    if unfinished:
        warn(
            f"{counted(unfinished, 'call')} had not ended. If one is still running, erase again once it has."
        )
    for namespace, call, tool in left:
        warn(
            f"{namespace}: the call {call} of {tool} has no subject, but shares a run or a parent with this "
            "subject's calls. Its content remains. Read it with `show`, and erase it with --call if need be."
        )


def _what_is_in(plans: list[ErasurePlan]) -> str:
    parts = []
    if days := plans[0].days:
        parts.append(f"{counted(len(days), 'day')}, from {days[0]} through {days[-1]}")
    envelopes = sum(len(plan.places) for plan in plans)
    if envelopes or not days:
        parts.append(
            f"{counted(sum(plan.calls for plan in plans), 'call')} ({counted(envelopes, 'envelope')})"
        )
    return ", and of ".join(parts)
