"""Whose spans these are, and the masked notes that may be kept of them."""

from typing import NamedTuple

import msgspec

from arcaeon_instrument.adapters.spans.notes import CALLS, Note, Span
from arcaeon_instrument.adapters.spans.reading import read
from arcaeon_instrument.ledger.subjects import pseudonym
from arcaeon_instrument.recording.recorder import Recorder
from arcaeon_instrument.recording.rows import is_plain_id, row_label
from arcaeon_instrument.recording.scope import ATTRIBUTE_KEYS, EMPTY, Scope, scope_in

_decode = msgspec.json.Decoder(dict).decode


class Sender(NamedTuple):
    """With a `principal`, a bearer key has decided both, and the spans have no say."""

    namespace: str
    principal: str | None = None

    @property
    def prefix(self) -> str:
        """Of the names of its traces, which an agent and its MCP server share whatever their keys."""
        return f"{self.namespace} {'served' if self.principal else 'imported'} "


def masked_note(span: Span, sender: Sender, recorder: Recorder, now: float) -> Note:
    note = read(span, recorder.prices)
    note.received, note.is_top = now, True if not span.parent_id else span.parent_is_remote
    if note.name:
        note.name = row_label(note.name)
    if note.role != "other":
        note.service = row_label(str(span.resource.get("service.name", "")))
    if note.tool_call_id and not is_plain_id(note.tool_call_id):
        note.values["tool_call_id"], note.tool_call_id = note.tool_call_id, None
    if note.schemas:
        note.schemas = {row_label(name): digest for name, digest in note.schemas.items()}
    if (scope := note.scope.over(scope_in(span.resource, ATTRIBUTE_KEYS))) is not EMPTY:
        _keep_scope(note, scope, sender, recorder)
    if sender.principal and note.role in CALLS:
        note.scope = Scope(note.scope.subject, None, row_label(sender.principal))
    if note.values:
        note.values = _decode(recorder.encode(note.values))
    return note


def _keep_scope(note: Note, scope: Scope, sender: Sender, recorder: Recorder) -> None:
    subject, namespace, principal, approver = scope
    if approver:
        note.values["approver"] = approver
    if subject and not recorder.may_keep(subject):
        key = recorder.store.subject_key()
        note.pseudonym, subject = pseudonym(key, subject) if key else None, None
    if sender.principal:
        namespace = principal = None
    note.scope = Scope(
        subject, namespace and recorder.channel_for(namespace).namespace, principal and row_label(principal)
    )
