"""The start row and the end row of a call, and the envelopes that hold their values.

A row can never be erased, so it gets only ids, labels and statuses. Everything that a model, a tool or a
person wrote is copied, masked and put in the envelope.
"""

import os
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any

import msgspec

from arcaeon_instrument._internal.ledger import clock
from arcaeon_instrument._internal.ledger.canonical import Row, storable
from arcaeon_instrument._internal.ledger.entries import (
    UNKNOWN_TOOL,
    Entry,
    Subject,
    authority_block,
    by_pseudonym,
)
from arcaeon_instrument._internal.masking import (
    BUILT_IN,
    Copier,
    Found,
    Masker,
    Rules,
    envelope_data,
    marker,
    masked,
    texts_in,
)
from arcaeon_instrument._internal.recording.events import ABSENT, Outcome, Request
from arcaeon_instrument._internal.recording.options import MAX_LABEL_CHARACTERS, Options
from arcaeon_instrument._internal.recording.runs import Run
from arcaeon_instrument._internal.recording.scope import Scope

MOST_YIELDED_VALUES = 100_000

# These parts of an agent's injected state were seen by the model anyway, or only name things.
_NOT_PRIVATE = frozenset({"messages", "tools", "tool_call_id", "metadata", "callbacks", "execution_info"})
_ID = re.compile(r"[\w.:/@|=+-]{1,200}", re.ASCII)
# Pydantic's errors quote the whole input, injected arguments included. They cut the quote at any place,
# so masking rules cannot recognise a secret in it.
_QUOTED_INPUT = re.compile(r"input_value=.{0,200}?(?=, input_type=)", re.DOTALL)
_LONGEST_MEAN_TOKEN = 16


class StartRow:
    """A call's start row, whose `line` is set once it is in the ledger. It leads to the call's values."""

    def __init__(self, call: str, written: Callable[[bytes], object] | None) -> None:
        self.call = call
        self.line = b""
        self._written = written

    def take(self, line: bytes) -> None:
        self.line = line
        if self._written:
            self._written(line)
        self._written = None


class Rows:
    """Makes the rows of one call. A secret that is found in its start is also masked in its end."""

    late_policy: Row | None = None  # A verdict that came after the start row was made.
    start_row: StartRow | None = None  # Only a call with private values needs this, to read them back.
    may_get_a_subject = False  # A span around the call may yet name one.
    _subjects: Sequence[Subject] = ()
    _tool = UNKNOWN_TOOL
    _injected: dict[str, Any] | None = None
    _start_data = b""

    def __init__(self, call: str, options: Options, rules: Rules, run: Run | None, store: str) -> None:
        self._run = run
        self._written = run.take if run and run.location == store else None
        self._call = call
        self._options = options
        self._rules = rules
        self._masker = Masker(rules)
        self._salts = os.urandom(32).hex()  # One system call gives the salts of both envelopes.

    def start(self, request: Request, scope: Scope, namespace: str, parent: str | None, at_ns: int) -> Entry:
        """Return the start row and its envelope."""
        values: dict[str, Any] = {} if request.arguments is ABSENT else {"arguments": request.arguments}
        if request.tool_exists:
            self._tool = row_label(request.tool)
        else:
            values["tool"] = request.tool
        row: Row = {
            "op": "tool.start",
            "call": self._call,
            "at": clock.timestamp(at_ns),
            "tool": self._tool,
            "via": request.via,
            "authority": _authority(
                self._options, scope.principal, scope.agent_version, namespace, request.schema_hash
            ),
        }
        if self._run:
            row["run"] = self._run.id
        if parent:
            row["parent"] = parent
        if request.resumes:
            row["resumes"] = request.resumes.call
        if scope.values_from:
            row["values_from"] = scope.values_from
        if request.policy:
            row["policy"] = request.policy
        if request.notes:
            values.update(request.notes)
        if request.observed_after:
            row["observed"] = "after"
        if request.span_id:
            row["trace_id"] = f"{request.trace_id:032x}"
            row["span_id"] = f"{request.span_id:016x}"
        # An id or a model's name that could hold anything else is stored as content.
        if request.tool_call_id is not None:
            place = row if is_plain_id(request.tool_call_id) else values
            place["tool_call_id"] = request.tool_call_id
        if request.model is not None:
            place = row if is_plain_id(request.model) else values
            place["model"] = request.model
        if request.provider is not None:
            place = row if is_plain_id(request.provider) else values
            place["provider"] = request.provider
        if request.host_run_id is not None:
            host_run_id = str(request.host_run_id)
            place = row if is_plain_id(host_run_id) else values
            place["host_run_id"] = host_run_id
        if request.conversation is not None:
            values["conversation"] = request.conversation
        if scope.approver:
            values["approver"] = scope.approver
        if scope.on_behalf_of:
            values["on_behalf_of"] = scope.on_behalf_of
        if scope.attributes:
            values["attributes"] = scope.attributes
        self._masker.declared = request.secret_names
        self._masker.accepted = request.accepted_names
        self._injected = request.injected
        self._name_subjects(scope, request.pseudonyms)
        data = self._data(values)
        if self._injected:
            self._start_data = data
        written = self._written
        if scope.is_private:
            self.start_row = StartRow(self._call, written)
            written = self.start_row.take
        return Entry(row, data, self._subjects, self._salts[:32], written, None, self.may_get_a_subject)

    def end(self, outcome: Outcome, duration_ns: int, values: dict[str, Any]) -> Entry:
        """Return the end row and its envelope. `values` holds what else became known during the call."""
        row: Row = {
            "op": "tool.end",
            "call": self._call,
            "tool": self._tool,
            "status": outcome.status,
            "duration_us": max(0, duration_ns // 1000),
        }
        if self._run:
            row["run"] = self._run.id
        if self.late_policy:
            row["policy"] = self.late_policy
        if outcome.reason:
            row["reason"] = outcome.reason
        if outcome.result is not ABSENT:
            values["result"] = outcome.result
        if outcome.error is not ABSENT:
            values["error"] = _without_quoted_input(outcome.error)
        if outcome.artifact is not None:
            values["artifact"] = outcome.artifact
        if outcome.notes:
            values.update(outcome.notes)
        try:
            if self._injected:
                self._mask_injected(self._injected, values.get("error"))
            data = self._data(values)
        except (MemoryError, RecursionError):
            data = b'{"result":"<not recorded: too large>"}'
        return Entry(row, data, self._subjects, self._salts[32:], self._written, None, self.may_get_a_subject)

    def context(self, scope: Scope, conversation: Any, pseudonyms: Sequence[str] | None = None) -> Entry:
        """Return the row that says whom a call concerns, for values that came after its other rows."""
        self._name_subjects(scope, pseudonyms)
        data = self._data(context_values(scope, conversation))
        row: Row = {"op": "tool.context", "call": self._call}
        return Entry(row, data, self._subjects, self._salts[:32], has_own_key=self.may_get_a_subject)

    def _name_subjects(self, scope: Scope, pseudonyms: Sequence[str] | None) -> None:
        if scope.subjects:
            self.set_subjects(scope.subjects)
        elif known := pseudonyms or scope.pseudonyms:
            self._subjects = by_pseudonym(known)

    def hide(self, request: Request) -> None:
        """Mask in the end row what a later observer knows to be injected or secret."""
        self._injected = self._injected or request.injected
        self._masker.declared |= request.secret_names

    def set_subjects(self, subjects: Sequence[str] | None) -> None:
        """Set the call's subjects, unless it has some."""
        if subjects and not self._subjects:
            self._subjects = [Subject(each, may_keep(each, self._options, self._rules)) for each in subjects]

    def copy(self, value: Any) -> Any:
        """Copy a value that is written later, because the tool may change it before then."""
        return Copier(self._masker.binary).copy(value)

    def _data(self, values: dict[str, Any]) -> bytes:
        return envelope_data(values, self._masker, content=self._options.content)

    def _mask_injected(self, injected: dict[str, Any], error: object) -> None:
        """Mask injected text wherever it appears. Mask text inside injected objects if the error has it."""
        texts = [storable(value) for value in injected.values() if type(value) is str]
        if isinstance(error, str):
            inner = Copier(bytes, most_values=10_000, leave_out=_NOT_PRIVATE).copy(injected)
            texts += (text for text in texts_in(inner) if text in error)
        not_among_arguments = [text for text in texts if text.encode() not in self._start_data]
        self._masker.remember(not_among_arguments, "injected")


class MaskedRows(Rows):
    """Makes the rows of a call whose values are masked already."""

    def _data(self, values: dict[str, Any]) -> bytes:
        return msgspec.json.encode(values)


def context_values(scope: Scope, conversation: Any) -> dict[str, Any]:
    """Return the values, apart from the subjects, that a call may still get after it has been written."""
    values = {
        "on_behalf_of": scope.on_behalf_of,
        "attributes": scope.attributes,
        "conversation": conversation,
    }
    return {name: value for name, value in values.items() if value is not None}


def may_keep(subject: str, options: Options, rules: Rules) -> bool:
    """Return whether an envelope may hold the subject's id, and not just its pseudonym."""
    return options.content and _is_no_secret(subject, rules)


@lru_cache(maxsize=1024)
def _authority(
    options: Options,
    principal: str | None,
    agent_version: str | None,
    namespace: str,
    schema_hash: str | None,
) -> Row:
    """Return a start row's authority block. Many rows share it, so it must not be changed."""
    label = row_label(options.principal_in(principal, namespace))
    block = authority_block(label, options.capability_version, schema_hash, options.time_source)
    if agent_version := agent_version or options.agent_version:
        block["agent_version"] = row_label(agent_version)
    return block


@lru_cache(maxsize=1024)
def row_label(text: str) -> str:
    """Return a name, masked and cut so that it can go into a row."""
    return Masker(BUILT_IN).text(storable(str(text)))[:MAX_LABEL_CHARACTERS]


@lru_cache(maxsize=1024)
def _is_no_secret(text: str, rules: Rules) -> bool:
    return Masker(rules).is_clean(text)


def is_plain_id(value: object) -> bool:
    """Return whether `value` looks like an id and holds no secret, so that it can go into a row."""
    return type(value) is str and bool(_ID.fullmatch(value)) and Masker(BUILT_IN).is_clean(value)


def _without_quoted_input(error: Any) -> Any:
    return _QUOTED_INPUT.sub(f"input_value={marker('input')}", error) if isinstance(error, str) else error


class Yielded:
    """Collects what a generator yields, in bounded memory, as the result of its call."""

    def __init__(self) -> None:
        self._copier = Copier(Masker(BUILT_IN).binary, most_values=MOST_YIELDED_VALUES)
        self._items: list[Any] = []
        self._left_out = 0

    def add(self, item: Any) -> None:
        """Copy `item` now, because a generator may yield the same buffer again with new content."""
        if self._copier.is_full:
            self._left_out += 1
        else:
            self._items.append(self._copier.copy(item))

    def result(self) -> list[Any]:
        """Return the items, with any secret masked that is split over several of them."""
        items = self._items
        # The copy of a bytes object is a dictionary with the keys "bytes" and "text".
        texts = [item.get("text") if type(item) is dict and "bytes" in item else item for item in items]
        if len(texts) > 1 and all(type(text) is str for text in texts):
            for at, text in _mask_split_secrets([str(text).encode() for text in texts]).items():
                items[at] = {**items[at], "text": text} if type(items[at]) is dict else text
        return [*items, f"<{self._left_out} more not recorded>"] if self._left_out else items


def _mask_split_secrets(pieces: list[bytes]) -> dict[int, str]:
    """Find secrets in the joined pieces. Return the masked text of each piece that holds part of one."""
    whole = b"".join(pieces)
    starts = [0, *accumulate(map(len, pieces))]
    # If the pieces are lines or records, the value after a name such as `password=` ends with its piece.
    # If they are a model's tokens, it runs on into the next ones.
    are_tokens = len(whole) < _LONGEST_MEAN_TOKEN * len(pieces)
    masker = Masker(BUILT_IN)
    parts = defaultdict(list)
    for start, end, kind, _ in masker.finds(whole, named=are_tokens):
        for at in range(bisect_right(starts, start) - 1, bisect_right(starts, end - 1)):
            parts[at].append(Found(max(0, start - starts[at]), min(len(pieces[at]), end - starts[at]), kind))
    return {
        at: masked(pieces[at], [*found, *masker.finds(pieces[at])]).decode("utf-8", "replace")
        for at, found in parts.items()
    }
