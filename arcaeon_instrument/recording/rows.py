"""The two rows of a call, and the envelopes that go with them."""

import os
import re
from functools import lru_cache
from typing import Any

import msgspec

from arcaeon_instrument.ledger import clock
from arcaeon_instrument.ledger.authority import authority_block
from arcaeon_instrument.ledger.canonical import Row
from arcaeon_instrument.ledger.entries import UNKNOWN_TOOL, Entry, Subject
from arcaeon_instrument.ledger.texts import storable
from arcaeon_instrument.masking import BUILT_IN, Copier, Masker, Rules, envelope_data, marker, texts_in
from arcaeon_instrument.recording.events import ABSENT, Outcome, Request
from arcaeon_instrument.recording.options import MAX_LABEL_CHARACTERS, Options
from arcaeon_instrument.recording.runs import Run
from arcaeon_instrument.recording.scope import Scope

# Parts of an agent's injected state that the model has seen anyway, or that only name things.
_NOT_PRIVATE = frozenset({"messages", "tools", "tool_call_id", "metadata", "callbacks", "execution_info"})
_ID = re.compile(r"[\w.:/@|=+-]{1,200}", re.ASCII)
# Pydantic quotes the whole input, injected arguments included, and cuts it where no rule can follow.
_QUOTED_INPUT = re.compile(r"input_value=.{0,200}?(?=, input_type=)", re.DOTALL)


class Rows:
    """Makes the rows of one call."""

    def __init__(self, call: str, options: Options, rules: Rules, run: Run | None, store: str) -> None:
        self._run = run
        self._written = run.take if run and run.location == store else None
        self._call = call
        self._options = options
        self._rules = rules
        self._masker = Masker(rules)
        self._subject: Subject | None = None
        self._tool = UNKNOWN_TOOL
        self._injected: dict[str, Any] | None = None
        self._start_data = b""
        self.late_policy: Row | None = None  # the verdict of an observer that came after a span
        self._salts = os.urandom(32).hex()  # one system call for both envelopes

    def start(self, request: Request, scope: Scope, namespace: str, parent: str | None, at_ns: int) -> Entry:
        options = self._options
        values: dict[str, Any] = {} if request.arguments is ABSENT else {"arguments": request.arguments}
        if request.tool_exists:
            self._tool = row_label(request.tool)
        else:
            values["tool"] = request.tool
        principal = row_label(options.principal_in(scope.principal, namespace))
        row: Row = {
            "op": "tool.start",
            "call": self._call,
            "at": clock.timestamp(at_ns),
            "tool": self._tool,
            "via": request.via,
            "authority": authority_block(
                principal, options.capability_version, request.schema_hash, options.time_source
            ),
        }
        if self._run:
            row["run"] = self._run.id
        if parent:
            row["parent"] = parent
        if request.resumes:
            row["resumes"] = request.resumes
        if request.policy:
            row["policy"] = request.policy
        if request.notes:
            values.update(request.notes)
        if request.observed_after:
            row["observed"] = "after"
        if request.span_id:
            row["trace_id"], row["span_id"] = f"{request.trace_id:032x}", f"{request.span_id:016x}"
        for name, value in (("tool_call_id", request.tool_call_id), ("model", request.model)):
            if value is not None:
                (row if is_plain_id(value) else values)[name] = value
        if request.conversation is not None:
            values["conversation"] = request.conversation
        if scope.approver:
            values["approver"] = scope.approver
        self._masker.declared = request.secret_names
        self._masker.accepted = request.accepted_names
        self._injected = request.injected
        if scope.subject:
            self.concerns(scope.subject)
        elif request.pseudonym:
            self._subject = Subject(request.pseudonym, keep_id=False, is_pseudonym=True)
        data = self._data(values)
        self._start_data = data if self._injected else b""
        return Entry(row, data, self._subject, self._salts[:32], self._written)

    def end(self, outcome: Outcome, duration_ns: int, values: dict[str, Any]) -> Entry:
        """`values` holds whatever else came to light during the call."""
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
        return Entry(row, data, self._subject, self._salts[32:], self._written)

    def hide(self, injected: dict[str, Any] | None) -> None:
        self._injected = self._injected or injected

    def concerns(self, subject: str | None) -> None:
        if subject and not self._subject:
            self._subject = Subject(subject, may_keep(subject, self._options, self._rules))

    def copy(self, value: Any) -> Any:
        """For a value that is written later, and may be changed before then."""
        return Copier(self._masker.binary).copy(value)

    def _data(self, values: dict[str, Any]) -> bytes:
        return envelope_data(values, self._masker, content=self._options.content)

    def _mask_injected(self, injected: dict[str, Any], error: object) -> None:
        """Injected text is masked wherever it comes back; text inside injected objects, in errors."""
        texts = [storable(value) for value in injected.values() if type(value) is str]
        if isinstance(error, str):
            inner = Copier(bytes, most_values=10_000, leave_out=_NOT_PRIVATE).copy(injected)
            texts += (text for text in texts_in(inner) if text in error)
        self._masker.remember([text for text in texts if text.encode() not in self._start_data], "injected")


class MaskedRows(Rows):
    def _data(self, values: dict[str, Any]) -> bytes:
        return msgspec.json.encode(values)


def may_keep(subject: str, options: Options, rules: Rules) -> bool:
    return options.content and _is_no_secret(subject, rules)


@lru_cache(maxsize=1024)
def row_label(text: str) -> str:
    """A name for a row, where nothing can be erased later."""
    return Masker(BUILT_IN).text(storable(str(text)))[:MAX_LABEL_CHARACTERS]


@lru_cache(maxsize=1024)
def _is_no_secret(text: str, rules: Rules) -> bool:
    return Masker(rules).is_clean(text)


def is_plain_id(value: object) -> bool:
    return type(value) is str and bool(_ID.fullmatch(value)) and Masker(BUILT_IN).is_clean(value)


def _without_quoted_input(error: Any) -> Any:
    return _QUOTED_INPUT.sub(f"input_value={marker('input')}", error) if isinstance(error, str) else error
