"""Which span is whose parent. A program that seeds `random` repeats its ids, so times may have to tell."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable
from operator import attrgetter

from arcaeon_instrument.adapters.spans.notes import MCP, Note

TOLERANCE_NS = 100_000  # a copy may have been through a float, and a row has microseconds

_start = attrgetter("start_ns")


def with_parents(notes: Iterable[Note]) -> list[tuple[Note, Note | None]]:
    """Each span once, by start. The newest copy counts, as an older one may have lost its content."""
    by_id: dict[int, list[Note]] = {}
    for note in notes:
        namesakes = by_id.setdefault(note.span_id, [])
        at = bisect_right(namesakes, note.start_ns + TOLERANCE_NS, key=_start) if namesakes else 0
        if at and namesakes[at - 1].start_ns >= note.start_ns - TOLERANCE_NS:
            note.start_ns = namesakes[at - 1].start_ns  # an id may have been made from it
            namesakes[at - 1] = note
        else:
            namesakes.insert(at, note)
    spans = sorted((note for each in by_id.values() for note in each), key=attrgetter("start_ns", "span_id"))
    if len(spans) == len(by_id):
        return [(note, by_id[note.parent_id][0] if note.parent_id in by_id else None) for note in spans]
    seen: Counter[tuple[int, int]] = Counter()
    pairs = []
    for note in spans:
        ids = (note.span_id, note.parent_id)
        namesakes, is_repeated = by_id.get(note.parent_id, []), len(by_id[note.span_id]) > 1
        pairs.append((note, _parent_among(namesakes, note, seen[ids], is_repeated=is_repeated)))
        seen[ids] += 1
    return pairs


def _parent_among(namesakes: list[Note], child: Note, earlier: int, *, is_repeated: bool) -> Note | None:
    """One that was open when it began. Where executions overlap, the nth child goes with the nth parent."""
    begun = bisect_right(namesakes, child.start_ns + TOLERANCE_NS, key=_start)
    for each in (namesakes[at] for at in (earlier, begun - 1, begun - 2) if 0 <= at < begun):
        if each is not child and child.start_ns <= each.end_ns + TOLERANCE_NS:
            return each
    if child.role not in MCP:
        return None
    # A server has a clock of its own.
    near = namesakes[earlier : earlier + 1] if is_repeated else namesakes[max(0, begun - 1) : begun + 1]
    others = (each for each in near if each is not child)
    return min(others, key=lambda each: abs(each.start_ns - child.start_ns), default=None)
