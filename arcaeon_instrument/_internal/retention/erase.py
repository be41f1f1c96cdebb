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
from functools import partial
from itertools import groupby
from typing import NamedTuple

import msgspec

from arcaeon_instrument._internal.ledger import clock
from arcaeon_instrument._internal.ledger.canonical import Row, digest_bytes, storable
from arcaeon_instrument._internal.ledger.entries import (
    Entry,
    Place,
    by_pseudonym,
    envelope_header,
    subject_in_envelope,
)
from arcaeon_instrument._internal.ledger.names import LedgerName
from arcaeon_instrument._internal.proof.signing import CheckpointSigner
from arcaeon_instrument._internal.reading import (
    ErasurePlan,
    content_reader,
    ledgers_of,
    pseudonym_in,
    recovered_ledgers,
    unfinished_erasures,
)
from arcaeon_instrument._internal.search.finder import searching
from arcaeon_instrument._internal.search.records import links_of, related_without_subject
from arcaeon_instrument._internal.store.protocol import Store
from arcaeon_instrument._internal.store.queries import rows_with
from arcaeon_instrument.errors import ArcaeonError

_DIGESTS_IN_A_ROW = 1000


@dataclass(frozen=True)
class Selection:
    """Says what to erase: some subjects, some calls, or all days before one."""

    subjects: Sequence[str] = ()
    calls: Sequence[str] = ()
    before_day: str | None = None
    namespaces: Sequence[str] = ()  # If there are none, every namespace is searched.


def plans_for(store: Store, selection: Selection) -> list[ErasurePlan]:
    """Returns a plan for each namespace and subject that has such content. It changes nothing."""
    store.require_original()
    plans = []
    for namespace in dict.fromkeys(name.namespace for name in recovered_ledgers(store, selection.namespaces)):
        if selection.before_day:
            before = min(selection.before_day, clock.now()[:10])  # Only a day that is over can be erased.
            days = [day for day in store.content_days(namespace) if day < before]
            plans.append(ErasurePlan(namespace, days=days))
        else:
            plans += _find(store, namespace, selection)
    return [plan for plan in plans if plan.places or plan.days]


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
        rows = partial(_rows_with, store, list(generations))
        links = {link for alias in aliases for row in rows(alias.encode()) for link in links_of(row)}
        if not links:
            continue
        with content_reader(store, namespace) as reader:
            for row in related_without_subject(rows(b'"op": "tool.'), links):
                if reader.read_bound_by(row)[0] != "erased":
                    left.append(LeftCall(namespace, str(row.get("call")), str(row.get("tool"))))
    return left


def _rows_with(store: Store, names: list[LedgerName], mark: bytes) -> Iterator[Row]:
    for name in names:
        with suppress(FileNotFoundError), store.snapshot(name) as snapshot:
            yield from rows_with(mark, snapshot, 0, None)


def _find(store: Store, namespace: str, selection: Selection) -> list[ErasurePlan]:
    """Returns a plan for each subject, and one for the calls. A call of several subjects is in one plan."""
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
    for stored in store.stored_lines(namespace) if by_name else ():
        header = envelope_header(stored.line)
        if header and header.call and (named := by_name.keys() & header.subjects):
            by_call.setdefault(header.call, by_name[min(named)])

    started, ended = set[str](), set[str]()
    for day, offset, line in store.stored_lines(namespace):
        header = envelope_header(line)
        if header and header.call and header.call in by_call:
            (started if header.kind == "tool.start" else ended).add(header.call)
            plan: ErasurePlan | None = by_call[header.call]
        else:
            plan = _plan_for_torn_piece(line, marks, has_header=header is not None)
        if plan:
            plan.places.append(Place(day, offset, len(line), digest_bytes(line)))
    for call in started | ended:
        by_call[call].calls += 1
        by_call[call].unfinished += call not in ended
    return plans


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
    subjects = by_pseudonym([plan.pseudonym] if plan.pseudonym else [])
    digests = [place.digest for place in plan.places]
    batches = [
        {"digests": digests[at : at + _DIGESTS_IN_A_ROW]} for at in range(0, len(digests), _DIGESTS_IN_A_ROW)
    ]
    for what in batches or [{"days": plan.days}]:
        yield Entry({"op": "erased", **what}, plan.reason, subjects, os.urandom(16).hex())
