"""Erasing content, so that every row and proof still verifies. The steps come in this order:

1. Find the envelopes by reading the content itself, which also holds those whose row was never written.
2. Save the plan, so that a crash cannot leave the erasure half done for good.
3. Write, sync and sign the `erased` rows.
4. Overwrite the content, and remove the plan.
"""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass

import msgspec

from arcaeon_instrument._internal.ledger import clock
from arcaeon_instrument._internal.ledger.canonical import digest_bytes, storable
from arcaeon_instrument._internal.ledger.entries import (
    Entry,
    Place,
    Subject,
    envelope_header,
    subject_in_envelope,
)
from arcaeon_instrument._internal.proof.signing import CheckpointSigner
from arcaeon_instrument._internal.reading import (
    ErasurePlan,
    pseudonym_in,
    recovered_ledgers,
    unfinished_erasures,
)
from arcaeon_instrument._internal.search.finder import searching
from arcaeon_instrument._internal.store.protocol import Store
from arcaeon_instrument.errors import ArcaeonError

_DIGESTS_IN_A_ROW = 1000


@dataclass(frozen=True)
class Selection:
    """Says what to erase: one subject, some calls, or all days before one."""

    subject: str | None = None
    calls: Sequence[str] = ()
    before_day: str | None = None
    namespace: str | None = None


def plans_for(store: Store, selection: Selection) -> list[ErasurePlan]:
    """Returns a plan for each namespace that holds such content. It changes nothing."""
    store.require_original()
    alias = pseudonym_in(store, selection.subject) if selection.subject is not None else None
    plans = []
    for namespace in dict.fromkeys(name.namespace for name in recovered_ledgers(store, selection.namespace)):
        plan = ErasurePlan(namespace, pseudonym=alias)
        if selection.before_day:
            before = min(selection.before_day, clock.now()[:10])  # Only a day that is over can be erased.
            plan.days = [day for day in store.content_days(namespace) if day < before]
        else:
            _find(store, plan, selection)
        if plan.places or plan.days:
            plans.append(plan)
    return plans


def call_and_its_pauses(store: Store, start: str, namespace: str | None) -> list[str]:
    """Returns the id of the call that starts with these digits, and the ids of the pauses that it resumes."""
    with searching(store, namespace) as search:
        # A whole id need not have a row, because a crash may have left only the call's content.
        ids = [start if re.fullmatch("[0-9a-f]{32}", start) else search.whole_id(start)]
        for each in ids:
            ids += {call["resumes"] for call in search.calls_with_id(each) if call["resumes"]} - set(ids)
        return ids


def _find(store: Store, plan: ErasurePlan, selection: Selection) -> None:
    subjects = {storable(each) for each in (selection.subject, plan.pseudonym) if each}
    calls = set(selection.calls)
    # A call may learn its subject only at its end, so the subject's calls are found in a pass of their own.
    for stored in store.stored_lines(plan.namespace) if subjects else ():
        header = envelope_header(stored.line)
        if header and header.call and header.subject in subjects:
            calls.add(header.call)
    marks = [*map(subject_in_envelope, subjects), *(call.encode() for call in selection.calls)]
    started, ended = set[str](), set[str]()
    for day, offset, line in store.stored_lines(plan.namespace):
        header = envelope_header(line)
        if header and header.call and header.call in calls:
            (started if header.kind == "tool.start" else ended).add(header.call)
        elif not _is_a_torn_piece(line, marks, has_header=header is not None):
            continue
        plan.places.append(Place(day, offset, len(line), digest_bytes(line)))
    plan.calls, plan.unfinished = len(started | ended), len(started - ended)


def _is_a_torn_piece(line: bytes, marks: list[bytes], *, has_header: bool) -> bool:
    """Says whether a line is what a crash left of an envelope that may be one of the wanted ones.

    A power cut leaves zeros in place of some bytes. If those hide whose envelope it was, it is erased too.
    """
    if 0 in line:
        return bool(line.strip(b"\0 ")) and (not has_header or any(mark in line for mark in marks))
    return not has_header and any(mark.rstrip(b'"') in line for mark in marks)


def carry_out(store: Store, plans: list[ErasurePlan]) -> None:
    for plan in plans:
        store.key_values("erasures").write(os.urandom(16).hex(), msgspec.json.encode(plan))
    finish_erasures(store)


def finish_erasures(store: Store) -> int:
    """Does steps 3 and 4 for each saved plan, and returns how many there were. Each step can be repeated."""
    saved = store.key_values("erasures")
    if not any(unfinished_erasures(store)):
        return 0
    with store.sealing():
        waiting = list(unfinished_erasures(store))
        for name, plan in waiting:
            if not plan.has_rows:
                with closing(store.writer(plan.namespace)) as writer:
                    writer.sync(writer.append(list(_entries(plan))))
                    # On a host without the key, the rows stay unsigned until an agent next signs.
                    with suppress(ArcaeonError):
                        CheckpointSigner(store, writer).checkpoint()
                plan.has_rows = True
                saved.write(name, msgspec.json.encode(plan))
            store.erase(plan.namespace, plan.places, plan.days)
            saved.remove(name)
    return len(waiting)


def _entries(plan: ErasurePlan) -> Iterator[Entry]:
    subject = Subject(plan.pseudonym, keep_id=False, is_pseudonym=True) if plan.pseudonym else None
    digests = [place.digest for place in plan.places]
    batches = [
        {"digests": digests[at : at + _DIGESTS_IN_A_ROW]} for at in range(0, len(digests), _DIGESTS_IN_A_ROW)
    ]
    for what in batches or [{"days": plan.days}]:
        yield Entry({"op": "erased", **what}, plan.reason, subject, os.urandom(16).hex())
