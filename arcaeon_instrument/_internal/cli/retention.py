"""`erase` and `retire`, which remove records, and `hold` and `retention`, which stop that."""

import math
import os
import time
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import click

from arcaeon_instrument._internal.adapters.receiver.intake import erase_from_inbox, namespaces_in_inbox
from arcaeon_instrument._internal.cli.output import (
    BOUNDED,
    all_namespaces_option,
    by_option,
    counted,
    json_option,
    namespace_option,
    print_json,
    print_result,
    refuse_several_namespaces,
    say,
    store_option,
    warn,
)
from arcaeon_instrument._internal.holds import Hold, StoreRules
from arcaeon_instrument._internal.ledger.clock import seconds_in
from arcaeon_instrument._internal.ledger.entries import (
    Entry,
    Subject,
    by_pseudonym,
    parse_envelope,
    subject_in_envelope,
)
from arcaeon_instrument._internal.ledger.names import LedgerName, checked_namespace
from arcaeon_instrument._internal.masking import BUILT_IN, Masker
from arcaeon_instrument._internal.proof.day_files import day_of
from arcaeon_instrument._internal.reading import ErasurePlan, content_reader, ledgers_of, pseudonym_in
from arcaeon_instrument._internal.retention.erase import (
    LeftCall,
    Request,
    Selection,
    between_erasures,
    call_and_its_pauses,
    calls_left_beside,
    carry_out,
    finish_erasures,
    plans_for,
    record_and_sign,
    stored_reason,
)
from arcaeon_instrument._internal.retention.retire import Retirement
from arcaeon_instrument._internal.search.filters import Filter
from arcaeon_instrument._internal.search.finder import searching
from arcaeon_instrument._internal.store.opening import open_store
from arcaeon_instrument._internal.store.protocol import Store
from arcaeon_instrument.errors import InvalidInputError

_subject_option = click.option(
    "--subject", "subjects", multiple=True, metavar="ID", help="This subject's calls, past and future."
)
_reason_option = click.option("--reason", required=True, help="Why. It is kept with the row.")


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
    request = Request(selection, stored_reason(reason or "", subjects), by)
    if not dry_run:
        opened.require_original()
        if finish_erasures(opened, request):
            warn("an earlier erasure was unfinished. It is finished now, and its calls are not counted here.")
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
            plan.reason, plan.by = request.reason, request.by
        plans = carry_out(opened, plans)
        opened.erase_leftovers(list(map(subject_in_envelope, subjects)))
    left = calls_left_beside(opened, selection) if subjects else []
    _print_plans(plans, left, kept, dry_run=dry_run, as_json=as_json)
    # A scheduled sweep that leaves held calls has done its job. A subject's request has not been met in full.
    return BOUNDED if kept and subjects else 0


def _erase_waiting_spans(store: Store, subjects: Sequence[str], namespaces: set[str]) -> Iterator[str]:
    """Erases the subjects from the receiver's inbox, and yields sentences about what has to stay."""
    rules = StoreRules(store)
    for namespace in sorted(namespaces):
        if hold := rules.of(namespace).hold_on_everything:
            raise InvalidInputError(f"nothing was erased, because {namespace} is under {hold}")
    for namespace in sorted(namespaces):
        yield from erase_from_inbox(store, subjects, namespace, rules.of(namespace).by_pseudonym)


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


@click.command()
@click.argument("namespace")
@click.option(
    "--through", type=click.IntRange(1), required=True, metavar="N", help="The last generation to remove."
)
@click.option(
    "--archive",
    metavar="s3://BUCKET/PREFIX",
    help="Where they are archived. Default: wherever `archive` has copied this store.",
)
@click.option("--without-archive", is_flag=True, help="Delete them even if they are not archived.")
@click.option("--dry-run", is_flag=True, help="Only say what would be removed.")
@by_option
@store_option
@json_option
def retire(
    namespace: str,
    through: int,
    archive: str | None,
    without_archive: bool,
    dry_run: bool,
    by: str,
    store: str | None,
    as_json: bool,
) -> None:
    """Delete the oldest generations of NAMESPACE with their content, and record that in the ledger."""
    if archive is not None and without_archive:
        raise click.UsageError("give --archive or --without-archive, but not both")
    opened = open_store(store)
    named = None if archive is None else [archive]
    last = LedgerName(checked_namespace(namespace), through)
    retirement = Retirement(opened, last, [] if without_archive else named)
    opened.require_original()
    if not dry_run:
        retirement.carry_out(by)
    for name, broken in retirement.generations.items():
        message = f"{name} would be retired." if dry_run else f"{name} is retired."
        if broken:
            message += " It was broken."
        result = {"ledger": str(name), "broken": broken, "removed": not dry_run}
        if url := retirement.archived_in.get(name):
            message += f" It is archived in {url}."
            result["archive"] = url
        print_result(result, message, as_json=as_json)
    if not (retirement.generations or as_json):
        say("Those generations are retired already.")


@click.group()
def hold() -> None:
    """Place, release and list legal holds. What is held cannot be erased or retired."""


@hold.command()
@_subject_option
@namespace_option
@all_namespaces_option
@_reason_option
@by_option
@store_option
@json_option
def add(
    subjects: tuple[str, ...],
    namespaces: tuple[str, ...],
    all_namespaces: bool,
    reason: str,
    by: str,
    store: str | None,
    as_json: bool,
) -> None:
    """Hold a subject's calls. With --namespace alone, hold that whole namespace."""
    _require_a_target(subjects, namespaces, all_namespaces, reason)
    opened = open_store(store)
    opened.require_original()
    # Every target is settled before any row is written, so that a refusal leaves nothing half done.
    targets: list[tuple[str, str | None]] = [
        (namespace, subject)
        for subject in subjects
        for namespace in _namespaces_to_hold(opened, subject, namespaces, all_namespaces)
    ] or [(namespace, None) for namespace in _namespaces(opened, namespaces)]
    # A hold has one id in all of its namespaces, so a later namespace can tell that it lacks this hold.
    ids = {subject: os.urandom(6).hex() for _, subject in targets}
    reach = {"every_namespace": True} if all_namespaces and not namespaces else {}
    with between_erasures(opened):
        for namespace, subject in targets:
            row = {"op": "hold", "hold": ids[subject], "by": by, **reach}
            whom = [Subject(subject, Masker(BUILT_IN).is_clean(subject))] if subject else []
            entry = Entry(row, stored_reason(reason, subjects), whom, os.urandom(16).hex())
            record_and_sign(opened, namespace, [entry])
            result = {"hold": row["hold"], "namespace": namespace, "subject": subject}
            sentence = f"{namespace}: the hold {row['hold']} is on {subject or 'the whole namespace'}."
            print_result(result, sentence, as_json=as_json)


def _require_a_target(
    subjects: Sequence[str], namespaces: Sequence[str], everywhere: bool, reason: str
) -> None:
    if not (subjects or namespaces or everywhere) or not all(subjects):
        raise click.UsageError("give --subject, or --namespace for a whole namespace")
    if not reason.strip():
        raise click.UsageError("say why, with --reason")


def _namespaces(store: Store, patterns: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(name.namespace for name in ledgers_of(store, patterns)))


def _namespaces_to_hold(store: Store, subject: str, patterns: Sequence[str], everywhere: bool) -> list[str]:
    candidates = _namespaces(store, patterns)
    with searching(store, patterns) as search:
        calls = search.calls(Filter(subject=(subject,), has_exact_subjects=True))
        reached = {call["namespace"] for call in calls}
    if "*" in subject and not reached:
        raise click.UsageError(f"no call has the subject {subject!r}, and a hold takes no wildcard")
    if not reached:
        warn(f"no call has the subject {subject!r} so far. Check how it is spelt.")
    if everywhere or len(candidates) == 1 or set(candidates) <= set(patterns):
        return candidates
    if not reached:
        raise click.UsageError("say where to hold it, with --namespace or --all-namespaces")
    refuse_several_namespaces(reached, patterns)
    return sorted(reached)


@hold.command()
@_subject_option
@namespace_option
@all_namespaces_option
@click.option("--id", "ids", multiple=True, help="This hold, as `hold list` shows it.")
@_reason_option
@by_option
@store_option
@json_option
def release(
    subjects: tuple[str, ...],
    namespaces: tuple[str, ...],
    all_namespaces: bool,
    ids: tuple[str, ...],
    reason: str,
    by: str,
    store: str | None,
    as_json: bool,
) -> None:
    """Release the hold on a subject. With --namespace alone, release the hold on that whole namespace."""
    _require_a_target(subjects, namespaces, all_namespaces or bool(ids), reason)
    opened = open_store(store)
    opened.require_original()
    holds = _holds(opened, namespaces, subjects)
    chosen = [each for each in holds if each.id in ids] if ids else _only_holds(holds, bool(subjects))
    if unknown := set(ids) - {each.id for each in chosen}:
        raise click.UsageError(f"no hold {min(unknown)!r} is in force there; see `hold list`")
    if unheld := [each for each in subjects if pseudonym_in(opened, each) not in _pseudonyms(chosen)]:
        raise click.UsageError(f"no hold on {unheld[0]!r} is in force there; see `hold list`")
    if not chosen:
        raise click.UsageError("no hold on that whole namespace is in force; see `hold list`")
    if subjects and not (ids or all_namespaces):
        refuse_several_namespaces((each.namespace for each in chosen), namespaces)
    _keep_in_later_namespaces(opened, chosen)
    for each in chosen:
        row = {"op": "hold.release", "hold": each.id, "by": by}
        why = stored_reason(reason, [*subjects, *filter(None, [_described(opened, each)["subject"]])])
        entry = Entry(row, why, by_pseudonym(_pseudonyms([each])), os.urandom(16).hex())
        namespace = each.namespace
        record_and_sign(opened, namespace, [entry])
        result = {"hold": each.id, "namespace": namespace, "released": True}
        print_result(result, f"{namespace}: the hold {each.id} is released.", as_json=as_json)


def _keep_in_later_namespaces(store: Store, ending: list[Hold]) -> None:
    """Gives a namespace its own row for a hold that goes on there, but is about to end where its row is."""
    for each in _holds(store, (), ()):
        if each.placed_in != each.namespace and each not in ending and each.id in {one.id for one in ending}:
            row = {name: each.row[name] for name in ("op", "hold", "by", "every_namespace")}
            why = stored_reason(_described(store, each)["reason"] or "", [])
            entry = Entry(row, why, by_pseudonym(_pseudonyms([each])), os.urandom(16).hex())
            record_and_sign(store, each.namespace, [entry])


def _only_holds(holds: list[Hold], on_subjects: bool) -> list[Hold]:
    """Returns the holds of one kind. Two on one target are for different matters, so the user must choose."""
    by_target: dict[tuple[str, str | None], Hold] = {}
    for each in holds:
        if bool(each.pseudonym) == on_subjects:
            other = by_target.setdefault((each.namespace, each.pseudonym), each)
            if other is not each:
                raise click.UsageError(f"both {other.id} and {each.id} hold that; choose with --id")
    return list(by_target.values())


def _pseudonyms(holds: list[Hold]) -> list[str]:
    return [each.pseudonym for each in holds if each.pseudonym]


def _holds(store: Store, namespaces: Sequence[str], subjects: Sequence[str]) -> list[Hold]:
    rules, wanted = StoreRules(store), {pseudonym_in(store, each) for each in subjects}
    holds = (
        each for namespace in _namespaces(store, namespaces) for each in rules.of(namespace).holds.values()
    )
    return [each for each in holds if not subjects or each.pseudonym in wanted]


def _described(store: Store, each: Hold) -> dict[str, Any]:
    with content_reader(store, each.placed_in) as reader:
        envelope = parse_envelope(reader.read_bound_by(each.row)[1])
    return {
        "hold": each.id,
        "namespace": each.namespace,
        "subject": (envelope and envelope.subject) or each.pseudonym,
        "at": each.row.get("ts"),
        "by": each.row.get("by"),
        "reason": envelope and envelope.data.get("reason"),
    }


@hold.command("list")
@_subject_option
@namespace_option
@store_option
@json_option
def list_holds(
    subjects: tuple[str, ...], namespaces: tuple[str, ...], store: str | None, as_json: bool
) -> None:
    """List the holds that are in force. A hold on a whole namespace is listed for any subject."""
    opened = open_store(store)
    wanted = {pseudonym_in(opened, each) for each in subjects}
    holds = [
        each for each in _holds(opened, namespaces, ()) if not wanted or each.pseudonym in (None, *wanted)
    ]
    for found in (_described(opened, each) for each in holds):
        whom, why = (
            found["subject"] or "the whole namespace",
            found["reason"] or "(the reason cannot be read)",
        )
        sentence = (
            f"{found['hold']}  {found['namespace']}: {whom}, by {found['by']} on {found['at']:.10}: {why}"
        )
        print_result(found, sentence, as_json=as_json)
    if not (holds or as_json):
        say("No hold is in force.")


@click.command()
@click.option("--at-least", metavar="AGE", help="The new period, as in 180d or 7y. Leave it out to see it.")
@click.option("--shorten", is_flag=True, help="Allow a period that is shorter than the present one.")
@namespace_option
@by_option
@store_option
@json_option
def retention(
    at_least: str | None,
    shorten: bool,
    namespaces: tuple[str, ...],
    by: str,
    store: str | None,
    as_json: bool,
) -> None:
    """Set or show the least time for which records are kept.

    It stops `retire` and `erase --older-than`, but not the erasure of a subject or a call.
    """
    opened = open_store(store)
    rules = StoreRules(opened)
    periods = {namespace: rules.days_to_keep(namespace) for namespace in _namespaces(opened, namespaces)}
    if at_least is not None:
        days = math.ceil(seconds_in(at_least) / 86_400)
        if not shorten and (longer := [each for each, present in periods.items() if present > days]):
            raise click.UsageError(
                f"{longer[0]} is kept for {counted(periods[longer[0]], 'day')}; give --shorten to lower that"
            )
        opened.require_original()
        row = {"op": "retention", "days": days, "every_namespace": not namespaces, "by": by}
        with between_erasures(opened):
            for namespace in periods:
                record_and_sign(opened, namespace, [Entry(row)])
                periods[namespace] = days
    for namespace, days in periods.items():
        if as_json:
            print_json({"namespace": namespace, "days": days})
        elif days:
            say(f"{namespace}: records are kept for at least {counted(days, 'day')}.")
        else:
            say(f"{namespace}: no least period is set.")
