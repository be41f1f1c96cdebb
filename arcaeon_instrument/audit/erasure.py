"""Erasing content, so that every row and proof still verifies. In this order:

1. find the envelopes, by the content itself, which also has those whose row was never written;
2. save the plan, so that a crash cannot leave it half done for good;
3. write and sync the `erased` rows;
4. overwrite the content, and drop the plan.
"""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass

import msgspec

from arcaeon_instrument.audit.erasure_plans import Plan, waiting_plans
from arcaeon_instrument.audit.ledgers import recovered_ledgers
from arcaeon_instrument.errors import ArcaeonError, InvalidInputError
from arcaeon_instrument.ledger import clock
from arcaeon_instrument.ledger.digests import digest_bytes
from arcaeon_instrument.ledger.entries import Entry, Place, Subject
from arcaeon_instrument.ledger.subjects import pseudonym
from arcaeon_instrument.ledger.texts import storable
from arcaeon_instrument.proof.notary import Notary
from arcaeon_instrument.store.protocol import Store

_DIGESTS_IN_A_ROW = 1000
_HEAD = re.compile(
    rb'\{"salt":"[0-9a-f]*","call":(?:"([0-9a-f]*)"|null),"subject":("(?:[^"\\]|\\.)*"|null),"kind":"([\w.]*)"'
)


@dataclass(frozen=True)
class Selection:
    subject: str | None = None
    calls: Sequence[str] = ()
    before_day: str | None = None
    namespace: str | None = None


def plans_for(store: Store, selection: Selection) -> list[Plan]:
    store.require_original()
    alias = pseudonym_in(store, selection.subject) if selection.subject is not None else None
    plans = []
    for namespace in dict.fromkeys(name.namespace for name in recovered_ledgers(store, selection.namespace)):
        plan = Plan(namespace, pseudonym=alias)
        if selection.before_day:
            plan.days = [
                day
                for day in store.content_days(namespace)
                if day < min(selection.before_day, clock.now()[:10])
            ]
        else:
            _find(store, plan, selection)
        if plan.places or plan.days:
            plans.append(plan)
    return plans


def pseudonym_in(store: Store, subject: str) -> str:
    if (key := store.subject_key()) is None:
        raise InvalidInputError(
            "finding a subject needs the store's private/subject.key, or ARCAEON_SUBJECT_KEY"
        )
    return pseudonym(key, subject)


def marks_of(subject: str | None, alias: str | None) -> list[bytes]:
    """How an envelope spells its subject."""
    return [msgspec.json.encode(storable(each)) for each in (subject, alias) if each]


def _find(store: Store, plan: Plan, selection: Selection) -> None:
    subjects = marks_of(selection.subject, plan.pseudonym)
    calls = {call.encode() for call in selection.calls}
    if subjects:  # a call may learn its subject only at its end
        for stored in store.stored_lines(plan.namespace):
            if (head := _HEAD.match(stored.line)) and head[2] in subjects and head[1]:
                calls.add(head[1])
    marks = [*subjects, *(calls if selection.calls else ())]
    started, ended = set[bytes](), set[bytes]()
    for day, offset, line in store.stored_lines(plan.namespace):
        head = _HEAD.match(line)
        if head and head[1] in calls:
            (started if head[3] == b"tool.start" else ended).add(head[1])
        elif not _is_a_torn_piece(line, head, marks):
            continue
        plan.places.append(Place(day, offset, len(line), digest_bytes(line)))
    plan.calls, plan.unfinished = len(started | ended), len(started - ended)


def _is_a_torn_piece(line: bytes, head: re.Match[bytes] | None, marks: list[bytes]) -> bool:
    """A power cut leaves zeros in place of some bytes. Whose the others are cannot always be told."""
    if 0 in line:
        return bool(line.strip(b"\0 ")) and (head is None or any(mark in line for mark in marks))
    return head is None and any(mark.rstrip(b'"') in line for mark in marks)


def carry_out(store: Store, plans: list[Plan]) -> None:
    for plan in plans:
        store.shelf("erasures").write(os.urandom(16).hex(), msgspec.json.encode(plan))
    finish_erasures(store)


def finish_erasures(store: Store) -> int:
    """Gives the number of plans that were waiting. Any step can be done twice."""
    shelf = store.shelf("erasures")
    if not any(waiting_plans(store)):
        return 0
    with store.sealing():
        waiting = list(waiting_plans(store))
        for name, plan in waiting:
            if not plan.has_rows:
                with closing(store.writer(plan.namespace)) as writer:
                    writer.sync(writer.append(list(_entries(plan))))
                    with suppress(ArcaeonError):  # without the key, the agent signs it with its next rows
                        Notary(store, writer).checkpoint()
                plan.has_rows = True
                shelf.write(name, msgspec.json.encode(plan))
            store.erase(plan.namespace, plan.places, plan.days)
            shelf.remove(name)
    return len(waiting)


def _entries(plan: Plan) -> Iterator[Entry]:
    subject = Subject(plan.pseudonym, keep_id=False, is_pseudonym=True) if plan.pseudonym else None
    digests = [place.digest for place in plan.places]
    batches = [
        {"digests": digests[at : at + _DIGESTS_IN_A_ROW]} for at in range(0, len(digests), _DIGESTS_IN_A_ROW)
    ]
    for what in batches or [{"days": plan.days}]:
        yield Entry({"op": "erased", **what}, plan.reason, subject, os.urandom(16).hex())
