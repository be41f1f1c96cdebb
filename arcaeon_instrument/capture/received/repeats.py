"""A program that seeds `random` gives the same ids each time. Their start tells such spans from copies."""

from arcaeon_instrument.capture.spans.notes import Note
from arcaeon_instrument.ledger.runs import seconds
from arcaeon_instrument.store.protocol import Receipt

_TOLERANCE_NS = 100_000  # a copy may have been through a float, and a row has microseconds


def executions_in(notes: list[Note]) -> list[list[Note]]:
    """The notes of one trace id, parted wherever a span's id comes again, the earliest first."""
    if len({note.span_id for note in notes}) == len(notes):
        return [notes]
    starts: dict[int, int] = {}
    number, numbers = 0, [0] * len(notes)
    for at, note in sorted(enumerate(notes), key=lambda each: each[1].start_ns):
        if note.start_ns - starts.setdefault(note.span_id, note.start_ns) > _TOLERANCE_NS:
            number, starts = number + 1, {note.span_id: note.start_ns}
        numbers[at] = number
    executions: list[list[Note]] = [[] for _ in range(number + 1)]
    for note, own in zip(notes, numbers, strict=True):  # in the order of their coming
        executions[own].append(note)
    return executions


def is_of_another(receipt: Receipt | None, note: Note) -> bool:
    return bool(receipt and receipt.at and abs(seconds(receipt.at) * 1e9 - note.start_ns) > _TOLERANCE_NS)
