"""Erasing content, so that every row and proof still verifies. The steps come in this order:

1. Find the envelopes that are not on hold, by reading the content itself, which also has those whose row was
   never written. Find the data keys that only those envelopes need. An encrypted line has a header, so no
   secret is needed.
2. Save the plan, so that a crash cannot leave the erasure half done for good.
3. Close those keys, so that writers give them up. Then look for what they encrypted since step 1.
4. Write, sync and sign the `erased` rows.
5. Destroy the keys. This makes every copy of the envelopes unreadable, unless it has its own old keyring.
6. Overwrite the content, and remove the plan.
"""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, groupby
from typing import NamedTuple

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from msgspec.structs import replace

from arcaeon_instrument._internal.holds import (
    StoreRules,
    first_day_to_keep,
    held_by_subject,
    marked_rows,
    subjects_inside,
)
from arcaeon_instrument._internal.ledger import clock
from arcaeon_instrument._internal.ledger.canonical import RAW_BYTES, Row, digest_bytes, storable
from arcaeon_instrument._internal.ledger.encryption import KEY_ID, NONCE_BYTES, clear_header, new_data_key
from arcaeon_instrument._internal.ledger.entries import (
    Entry,
    Place,
    by_pseudonym,
    envelope_header,
    subject_in_envelope,
)
from arcaeon_instrument._internal.ledger.names import LedgerName
from arcaeon_instrument._internal.masking import BUILT_IN, Masker, envelope_data
from arcaeon_instrument._internal.proof.signing import CheckpointSigner
from arcaeon_instrument._internal.reading import (
    ErasurePlan,
    content_reader,
    ledgers_of,
    pseudonym_in,
    recovered_ledgers,
    unfinished_erasures,
)
from arcaeon_instrument._internal.retention.retired_content import RetiredContent
from arcaeon_instrument._internal.search.finder import searching
from arcaeon_instrument._internal.search.records import links_of, related_without_subject
from arcaeon_instrument._internal.store.keyring import Ciphers, key_to_wrap_to
from arcaeon_instrument._internal.store.protocol import Store, StoredLine
from arcaeon_instrument._internal.store.queries import rows_with
from arcaeon_instrument.errors import ArcaeonError, InvalidInputError

_NAMES_IN_A_ROW = 1000  # One `erased` row has at most this many digests, and as many keys.
_NONCE = bytes(NONCE_BYTES)  # The key of a saved reason is used only once.


@dataclass(frozen=True)
class Selection:
    """Says what to erase: some subjects, some calls, or all days before one."""

    subjects: Sequence[str] = ()
    calls: Sequence[str] = ()
    before_day: str | None = None
    namespaces: Sequence[str] = ()  # If there are none, every namespace is searched.


class Request(NamedTuple):
    """What one `erase` command asks for, with its `stored_reason`, and who gave it."""

    selection: Selection
    reason: bytes
    by: str


def plans_for(store: Store, selection: Selection, kept: list[str] | None = None) -> list[ErasurePlan]:
    """Returns a plan for each namespace and subject that has such content. It changes nothing.

    It raises if a subject or a call that was asked for is on hold. Whatever else has to stay is left out of
    the plans, and `kept` gets a sentence about it.
    """
    store.require_original()
    names = recovered_ledgers(store, selection.namespaces)
    rules, kept = StoreRules(store), [] if kept is None else kept
    plans = []
    for namespace in dict.fromkeys(name.namespace for name in names):
        if selection.before_day:
            found = _sweep(store, namespace, selection.before_day, rules, kept)
        else:
            found = _find_unless_held(store, namespace, selection, rules, kept)
        for plan in filter(_has_work, found):
            plan.holds = sorted(rules.of(namespace).holds)
            plans.append(plan)
    return plans


def _has_work(plan: ErasurePlan) -> bool:
    return bool(plan.places or plan.days or plan.keys or plan.retired)


def _sweep(
    store: Store, namespace: str, before_day: str, rules: StoreRules, kept: list[str]
) -> list[ErasurePlan]:
    """Returns a plan for the whole days that can go, and one for the free calls on days with held ones."""
    today = clock.now()[:10]
    stored = {*store.content_days(namespace), *store.keyring().days(namespace)}
    days = {day for day in stored if day < min(before_day, today)}  # Only a day that is over can be erased.
    if not days:
        return []
    if hold := rules.of(namespace).hold_on_everything:
        kept.append(f"{namespace}: everything stays, because of {hold}.")
        return []
    period = rules.days_to_keep(namespace)
    if young := {day for day in days if day >= first_day_to_keep(today, period)}:
        kept.append(
            f"{namespace}: content from {min(young)} on stays, because it is kept for {period:,} days."
        )
        days -= young

    held = held_by_subject(store, rules, namespace)
    held_calls = {call for each in held.values() for call in each.calls}
    mixed = {day for day in days if any(day in each.envelopes for each in held.values())}
    for day, _, line in store.stored_lines(namespace, days - mixed) if held and days - mixed else ():
        header = clear_header(line) or envelope_header(line)
        if header and header.call in held_calls:
            mixed.add(day)
    # A retired call has no envelope here, but its key still opens its copies in an archive or a backup.
    for_copies = {day for day in days - mixed if held and _has_key_of(store, namespace, day, held)}
    if for_copies:
        kept.append(
            f"{namespace}: days whose keys stay, for retired calls on legal hold: {len(for_copies):,}."
        )
    mixed |= for_copies
    whole = ErasurePlan(namespace, days=sorted(days - mixed))
    others = ErasurePlan(namespace)
    staying, erased = set[str](), set[str]()
    for stored_line in store.stored_lines(namespace, mixed) if mixed else ():
        header = clear_header(stored_line.line) or envelope_header(stored_line.line)
        if header and header.call:
            (staying if header.call in held_calls else erased).add(header.call)
            if header.call not in held_calls:
                _add_envelope(others, stored_line)
    if staying:
        holds = ", ".join(hold.id for hold in rules.of(namespace).by_pseudonym.values())
        kept.append(f"{namespace}: calls that stay, because of a legal hold ({holds}): {len(staying):,}.")
    others.calls = len(erased)
    _settle_keys(store, namespace, [others])
    return [whole, others]


def _has_key_of(store: Store, namespace: str, day: str, pseudonyms: Collection[str]) -> bool:
    """Says whether a day has a data key that is, or may be, for one of these subjects."""
    named = [key.subjects for key in store.keyring().keys(namespace, day)]
    named += [envelope.subjects for envelope in RetiredContent(store, namespace).of_day(day).values()]
    return any(subjects is None or any(each in pseudonyms for each in subjects) for subjects in named)


def _find_unless_held(
    store: Store, namespace: str, selection: Selection, rules: StoreRules, kept: list[str]
) -> list[ErasurePlan]:
    holds = rules.of(namespace).by_pseudonym
    asked_for = {pseudonym_in(store, each) for each in selection.subjects}
    held = held_by_subject(store, rules, namespace)
    for alias, hold in holds.items():
        if alias in asked_for or not held[alias].calls.isdisjoint(selection.calls):
            raise InvalidInputError(f"nothing was erased, because in {namespace} that is under {hold}")
    held_calls = {call for each in held.values() for call in each.calls}
    plans, shared = _find(store, namespace, selection, held_calls, holds)
    if (on_everything := rules.of(namespace).hold_on_everything) and (shared or any(map(_has_work, plans))):
        raise InvalidInputError(f"nothing was erased, because {namespace} is under {on_everything}")
    if shared:
        kept.append(
            f"{namespace}: calls that stay, because another of their subjects is on hold: {shared:,}."
        )
    return plans


def call_and_its_pauses(store: Store, start: str, namespaces: Sequence[str]) -> list[str]:
    """Returns the id of the call that starts with these digits, and the ids of the pauses that it resumes."""
    with searching(store, namespaces) as search:
        # A whole id need not have a row, because a crash may have left only the call's content.
        ids = [start if re.fullmatch("[0-9a-f]{32}", start) else search.whole_id(start)]
        for each in ids:
            ids += {call["resumes"] for call in search.calls_with_id(each) if call["resumes"]} - set(ids)
        return ids


class LeftCall(NamedTuple):
    """A call whose content an erasure leaves, although it may concern the subject."""

    namespace: str
    call: str
    tool: str


def calls_left_beside(store: Store, selection: Selection) -> list[LeftCall]:
    """Returns the calls that have content and no subject, and share a run or a parent with the subjects'."""
    aliases = [pseudonym_in(store, each) for each in selection.subjects]
    names = ledgers_of(store, selection.namespaces)
    left = []
    for namespace, generations in groupby(names, lambda name: name.namespace):
        own = list(generations)
        of_subjects = [row for name in own for alias in aliases for row in marked_rows(store, name, alias)]
        calls = {row.get("call") for row in of_subjects}
        links = {link for row in of_subjects for link in links_of(row)}
        if not links:
            continue
        starts = related_without_subject(_starts_without_subject(store, own), links)
        # A row that names a subject late has only the call's id, so the other links come from its start.
        if more := {link for row in starts if row.get("call") in calls for link in links_of(row)} - links:
            links |= more
            starts = related_without_subject(_starts_without_subject(store, own), links)
        later = (row for name in own if starts for row in marked_rows(store, name, '"subject": "'))
        with content_reader(store, namespace) as reader:
            for row in related_without_subject(chain(starts, later), links):
                if reader.read_bound_by(row)[0] != "erased":
                    left.append(LeftCall(namespace, str(row.get("call")), str(row.get("tool"))))
    return left


def _starts_without_subject(store: Store, names: list[LedgerName]) -> Iterator[Row]:
    for name in names:
        with suppress(FileNotFoundError), store.snapshot(name) as snapshot:
            yield from rows_with(b'"op": "tool.start"', snapshot, 0, None, unless=b'"subject": "')


def _find(
    store: Store, namespace: str, selection: Selection, held_calls: set[str], held_subjects: Collection[str]
) -> tuple[list[ErasurePlan], int]:
    """Returns a plan for each subject, one for the calls, and the number of held calls that they leave out.

    A call of several subjects is in one plan.
    """
    of_calls = ErasurePlan(namespace)
    plans = [of_calls]
    by_name: dict[str, ErasurePlan] = {}  # An envelope names a subject by the id or by the pseudonym.
    for subject in dict.fromkeys(selection.subjects):
        alias = pseudonym_in(store, subject)
        plans.append(ErasurePlan(namespace, pseudonym=alias))
        by_name[storable(subject)] = by_name[alias] = plans[-1]
    by_call = dict.fromkeys(selection.calls, of_calls)
    marks = {call.encode(): of_calls for call in by_call}
    marks |= {subject_in_envelope(name): plan for name, plan in by_name.items()}

    # A call may learn its subjects only at its end, so their calls are found in a pass of their own.
    ciphers = Ciphers(store, namespace)
    for stored in store.stored_lines(namespace) if by_name else ():
        header = clear_header(stored.line) or envelope_header(stored.line)
        if header and header.call:
            subjects = subjects_inside(stored, ciphers) if header.subjects is None else header.subjects
            if named := by_name.keys() & subjects:
                by_call.setdefault(header.call, by_name[min(named)])

    shared = held_calls & by_call.keys()
    by_call = {call: plan for call, plan in by_call.items() if call not in shared}

    kinds: dict[str, set[str]] = defaultdict(set)  # These are the kinds of each call's envelopes.
    for stored in store.stored_lines(namespace):
        header = clear_header(stored.line) or envelope_header(stored.line)
        if header and header.call and header.call in by_call:
            kinds[header.call].add(header.kind)
            plan: ErasurePlan | None = by_call[header.call]
        elif header and header.kind == "hold":  # A hold that has been released still has its subject's id.
            plan = next((by_name[each] for each in header.subjects or () if each in by_name), None)
        else:
            plan = _plan_for_torn_piece(stored.line, marks, has_header=header is not None)
        if plan:
            _add_envelope(plan, stored)
    for call, found in kinds.items():
        by_call[call].calls += 1
        by_call[call].unfinished += found - {"tool.context"} == {"tool.start"}

    _add_keys_of_subjects(store, namespace, plans, held_subjects)
    shared |= _add_retired_envelopes(store, namespace, plans, held_subjects)
    _settle_keys(store, namespace, plans)
    return plans, len(shared)


def _add_retired_envelopes(
    store: Store, namespace: str, plans: list[ErasurePlan], held_subjects: Collection[str]
) -> set[str]:
    """Adds what was retired under keys that name no subject. Returns the calls that stay, for a hold."""
    by_alias = {plan.pseudonym: plan for plan in plans if plan.pseudonym}
    retired, staying = RetiredContent(store, namespace), set()
    for day in retired.days() if by_alias else ():
        for digest, envelope in retired.of_day(day).items():
            named = by_alias.keys() & envelope.subjects
            if named and any(each in held_subjects for each in envelope.subjects):
                staying.add(envelope.call)
            elif named:
                plan = by_alias[min(named)]
                plan.retired.append(digest)
                if envelope.key is None:
                    plan.unencrypted += 1
                elif envelope.is_key_shared:
                    plan.under_shared_keys += 1
                else:
                    plan.keys.setdefault(day, set()).add(envelope.key)
    return staying


def _add_keys_of_subjects(
    store: Store, namespace: str, plans: list[ErasurePlan], held_subjects: Collection[str]
) -> None:
    """A subject's key may have no envelope here, and still open copies in an archive or a backup."""
    by_alias = {plan.pseudonym: plan for plan in plans if plan.pseudonym}
    keyring, planned = store.keyring(), _keys_of(plans)
    for day in keyring.days(namespace) if by_alias else ():
        for key in keyring.keys(namespace, day):
            named = by_alias.keys() & (key.subjects or ())
            is_held = any(each in held_subjects for each in key.subjects or ())
            if named and not is_held and key.id not in planned.get(day, ()):
                by_alias[min(named)].keys.setdefault(day, set()).add(key.id)


def _add_envelope(plan: ErasurePlan, stored: StoredLine) -> None:
    day, offset, line = stored
    if encrypted := clear_header(line):
        plan.places.append(Place(day, offset, len(line), f"{RAW_BYTES}:{encrypted.digest}"))
        plan.keys.setdefault(day, set()).add(encrypted.key)
    else:
        plan.places.append(Place(day, offset, len(line), digest_bytes(line)))
        plan.unencrypted += envelope_header(line) is not None


def _plan_for_torn_piece(
    line: bytes, marks: dict[bytes, ErasurePlan], *, has_header: bool
) -> ErasurePlan | None:
    """Returns a plan if the line is what a crash left of an envelope that may be one of the wanted ones.

    A power cut leaves zeros in place of some bytes. If those hide whose envelope it was, it is erased too.
    """
    if 0 not in line:
        if has_header:
            return None
        return next((plan for mark, plan in marks.items() if mark.rstrip(b'"') in line), None)
    if not line.strip(b"\0 "):
        return None
    if_unknown = None if has_header else next(iter(marks.values()))
    return next((plan for mark, plan in marks.items() if mark in line), if_unknown)


def _settle_keys(store: Store, namespace: str, plans: list[ErasurePlan]) -> None:
    """Makes sure that no envelope outside these plans needs a key that they destroy.

    If such an envelope is the subject's own, it was written since the search, and it joins the plan.
    Otherwise its key has to stay.
    """
    plan_of_key = {key: plan for plan in plans for keys in plan.keys.values() for key in keys}
    plan_of_place = {(place.day, place.offset): plan for plan in plans for place in plan.places}
    erased_under: dict[str, list[ErasurePlan]] = defaultdict(list)
    shared, key_ids = set(), {key.encode() for key in plan_of_key}
    for day, offset, line in store.stored_lines(namespace, _keys_of(plans)) if plan_of_key else ():
        header = clear_header(line) if line[KEY_ID] in key_ids else None
        if header is None or header.key not in plan_of_key:
            continue
        plan = plan_of_place.get((day, offset))
        if plan is None and plan_of_key[header.key].pseudonym in (header.subjects or ()):
            plan = plan_of_key[header.key]
            plan.places.append(Place(day, offset, len(line), f"{RAW_BYTES}:{header.digest}"))
        if plan is None:
            shared.add(header.key)
        else:
            erased_under[header.key].append(plan)
    for key in shared:
        for plan in erased_under[key]:
            plan.under_shared_keys += 1
    for plan in plans:
        plan.keys = {day: keys - shared for day, keys in plan.keys.items() if keys - shared}


def _keys_of(plans: list[ErasurePlan]) -> dict[str, set[str]]:
    """Returns the keys that these plans destroy, by day."""
    by_day = defaultdict(set)
    for plan in plans:
        for day, keys in plan.keys.items():
            by_day[day].update(keys)
    return by_day


def carry_out(store: Store, plans: list[ErasurePlan]) -> list[ErasurePlan]:
    """Returns the plans as they were carried out. Writers may have added to them in the meantime."""
    named = {os.urandom(16).hex(): plan for plan in plans}
    with store.sealing():
        rules = StoreRules(store)
        for plan in plans:
            if plan.holds is not None and rules.of(plan.namespace).holds.keys() - set(plan.holds):
                raise InvalidInputError(f"nothing was erased, because {plan.namespace} has just got a hold")
        # An archiver may have added keys since step 1. Once a plan is saved, it leaves those envelopes out.
        for namespace in {plan.namespace for plan in plans}:
            own = [plan for plan in plans if plan.namespace == namespace]
            _add_keys_of_subjects(store, namespace, own, rules.of(namespace).by_pseudonym)
        for name, plan in named.items():
            _save(store, name, plan)
        _finish(store, named)
    return plans


def _save(store: Store, name: str, plan: ErasurePlan) -> None:
    """Saves a plan. Its reason is content, so it is encrypted, and is left out once the rows have it."""
    saved = replace(plan, reason=b"{}", reason_key=None)
    if not plan.has_rows:
        saved.reason = plan.reason
        if public_key := key_to_wrap_to(store.keyring().public_keys(), store.location):
            saved.reason_key, cipher = new_data_key(public_key, None)
            saved.reason = cipher.encrypt(_NONCE, plan.reason, None)
    store.key_values("erasures").write(name, msgspec.json.encode(saved))


def _reason_and_author(store: Store, plan: ErasurePlan, request: Request | None) -> tuple[bytes, str | None]:
    """Returns the `reason` and `by` of an interrupted plan, which goes on even if its reason is lost."""
    if plan.reason_key is None:
        return plan.reason, plan.by
    with suppress(InvalidInputError, InvalidTag):
        for content_key in store.content_keys():
            if secret := content_key.unwrap(plan.reason_key):
                return AESGCM(secret).decrypt(_NONCE, plan.reason, None), plan.by
    if request and _asks_for(store, request.selection, plan):
        return request.reason, request.by
    unknown = "unknown: this erasure was interrupted, and finished without the content key"
    return stored_reason(unknown, ()), plan.by


def _asks_for(store: Store, selection: Selection, plan: ErasurePlan) -> bool:
    """Says whether a selection would itself erase all that a plan does, so that its reason applies."""
    with suppress(InvalidInputError):  # A hold may have come since the plan was saved.
        return any(
            (own.namespace, own.pseudonym) == (plan.namespace, plan.pseudonym)
            and {*own.places, *own.days} >= {*plan.places, *plan.days}
            for own in plans_for(store, selection)
        )
    return False


@contextmanager
def between_erasures(store: Store) -> Iterator[None]:
    """Finishes any erasure that was decided on earlier, and lets no other begin during the block."""
    while True:
        finish_erasures(store)
        with store.sealing():
            if not any(unfinished_erasures(store)):
                yield
                return


def stored_reason(reason: str, subjects: Sequence[str]) -> bytes:
    """Returns an envelope's data for a reason, without the subjects' ids, because it outlives an erasure."""
    for subject in sorted(subjects, key=len, reverse=True):
        # An id counts only as a word of its own.
        reason = re.sub(rf"(?i)(?<![^\W_]){re.escape(subject)}(?![^\W_])", "[subject]", reason)
    return envelope_data({"reason": reason}, Masker(BUILT_IN), content=True)


def record_and_sign(store: Store, namespace: str, entries: Sequence[Entry]) -> None:
    with closing(store.writer(namespace)) as writer:
        writer.sync(writer.append(entries))
        # On a host without the key, the rows stay unsigned until an agent next signs.
        with suppress(ArcaeonError):
            CheckpointSigner(store, writer).checkpoint()


def finish_erasures(store: Store, request: Request | None = None) -> bool:
    """Finishes the erasures that were interrupted, and says whether there were any.

    `request` is that of the command which does so.
    """
    if not any(unfinished_erasures(store)):
        return False
    with store.sealing():
        _finish(store, {}, request)
    return True


def _finish(store: Store, own: dict[str, ErasurePlan], request: Request | None = None) -> None:
    """Does steps 3 to 6 for the saved plans, of which the caller made `own`. Each step can be repeated."""
    waiting = dict(unfinished_erasures(store))
    for name in waiting.keys() - own.keys():
        plan = waiting[name]
        plan.reason, plan.by = _reason_and_author(store, plan, request)
    waiting |= own
    saved = store.key_values("erasures")
    for name in saved.names():
        if name.endswith(".draft") and name not in waiting:  # A crash tore it.
            saved.remove(name)
    for namespace in {plan.namespace for plan in waiting.values()}:
        named = {name: plan for name, plan in waiting.items() if plan.namespace == namespace}
        _record(store, namespace, {name: plan for name, plan in named.items() if not plan.has_rows})
        _destroy(store, namespace, named)


def _record(store: Store, namespace: str, named: dict[str, ErasurePlan]) -> None:
    """Does steps 3 and 4."""
    plans = list(named.values())
    if not plans:
        return
    for day, keys in _keys_of(plans).items():
        store.keyring().close(namespace, day, keys)
    _settle_keys(store, namespace, plans)
    record_and_sign(store, namespace, [entry for plan in plans for entry in _entries(plan)])
    for name, plan in named.items():
        plan.has_rows = True
        _save(store, name, plan)


def _destroy(store: Store, namespace: str, named: dict[str, ErasurePlan]) -> None:
    """Does steps 5 and 6."""
    keyring = store.keyring()
    for day, keys in _keys_of(list(named.values())).items():
        keyring.destroy(namespace, day, keys)
    for name, plan in named.items():
        for day in plan.days:
            keyring.destroy(namespace, day, None)
        store.erase(namespace, plan.places, plan.days)
        RetiredContent(store, namespace).forget(plan.days, set(plan.retired))
        store.key_values("erasures").remove(name)


def _entries(plan: ErasurePlan) -> Iterator[Entry]:
    subjects = by_pseudonym([plan.pseudonym] if plan.pseudonym else [])
    digests = [*(place.digest for place in plan.places), *plan.retired]
    keys = sorted(chain.from_iterable(plan.keys.values()))
    batches = [{"days": plan.days}] if plan.days else []
    for at in range(0, max(len(digests), len(keys)), _NAMES_IN_A_ROW):
        batches.append({"digests": digests[at : at + _NAMES_IN_A_ROW]})
        if at < len(keys):
            batches[-1]["keys"] = keys[at : at + _NAMES_IN_A_ROW]
    for what in batches:
        yield Entry({"op": "erased", "by": plan.by, **what}, plan.reason, subjects, os.urandom(16).hex())
