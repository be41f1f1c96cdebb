"""A program that seeds `random` gives the same ids each time. Their start tells such spans from copies."""

from arcaeon_instrument.adapters.spans.notes import Note
from arcaeon_instrument.adapters.spans.parents import TOLERANCE_NS
from arcaeon_instrument.adapters.spans.tree import in_tree_order
from arcaeon_instrument.ledger.runs import seconds
from arcaeon_instrument.store.protocol import Receipt


def executions_in(notes: list[Note]) -> list[list[Note]]:
    """The notes of one trace id, parted wherever the id of a span with no parent here comes again."""
    if len({note.span_id for note in notes}) == len(notes):
        return [notes]
    executions: list[list[Note]] = [[]]
    highest: set[int] = set()
    for node in in_tree_order(notes):
        if node.parent is None:
            if node.note.span_id in highest:
                executions.append([])
                highest = set()
            highest.add(node.note.span_id)
        executions[-1].append(node.note)
    return executions


def is_of_another(receipt: Receipt | None, note: Note) -> bool:
    return bool(receipt and receipt.at and abs(seconds(receipt.at) * 1e9 - note.start_ns) > TOLERANCE_NS)
