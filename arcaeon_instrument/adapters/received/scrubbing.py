"""Erasing a subject from the spans that wait in the inbox."""

import msgspec

from arcaeon_instrument.adapters.spans.notes import CALLS, Note
from arcaeon_instrument.adapters.spans.tree import in_tree_order
from arcaeon_instrument.store.protocol import Parcel, Store

_TRACES_AT_ONCE = 500
_ERASED = {"absent": {"arguments": "erased", "result": "erased"}}

_decode = msgspec.json.Decoder(list[Note]).decode


def scrub_inbox(store: Store, subject: str, pseudonym: str, namespace: str | None) -> None:
    """Their calls are still recorded, without content."""
    names = [""]
    while names:
        with store.inbox() as inbox:
            names = inbox.traces(f"{namespace} " if namespace else "", names[-1], _TRACES_AT_ONCE)
            by_trace: dict[str, list[Parcel]] = {}
            for parcel in inbox.take(names):
                by_trace.setdefault(parcel.trace, []).append(parcel)
            inbox.add(
                [each for parcels in by_trace.values() for each in _scrubbed(parcels, subject, pseudonym)]
            )


def _scrubbed(parcels: list[Parcel], subject: str, pseudonym: str) -> list[Parcel]:
    notes = [_decode(parcel.notes) for parcel in parcels]
    every = [note for some in notes for note in some]
    if not any(note.scope.subject == subject or note.pseudonym == pseudonym for note in every):
        return parcels
    of_others = set()
    for node in in_tree_order(every):
        named = (each.note.scope.subject or each.note.pseudonym for each in (node, *node.ancestors()))
        if next(filter(None, named), subject) not in (subject, pseudonym):
            of_others.add((node.note.span_id, node.note.start_ns))
    for note in every:
        if (note.span_id, note.start_ns) not in of_others:
            note.values = dict(_ERASED) if note.role in CALLS else {}
            if note.scope.subject:
                note.scope, note.pseudonym = note.scope._replace(subject=None), pseudonym
    return [
        parcel._replace(notes=msgspec.json.encode(some)) for parcel, some in zip(parcels, notes, strict=True)
    ]
