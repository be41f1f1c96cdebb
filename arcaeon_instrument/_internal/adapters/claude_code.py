"""Recording Claude Code's hook events.

Each event is given to a new process. `PreToolUse` starts a call, and a later event ends it. `PostToolBatch`
lists every call of a turn afterwards, which is the only news of a call that Claude Code refused.

The processes of one session take turns, and keep a small note on each call in the store. The note links a
call's events, and shows that an event has arrived before. That happens when a hook is set up twice, for
example in the settings and in a plugin.

A refusal is known only by its text, which a tool can print too. But a tool that ran always has an end event.
So that event first leaves a mark outside the store, and the text of a marked call is never believed, even if
the event could not be recorded.
"""

import hmac
import json
import os
import re
import stat
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path
from typing import Any, Literal

import msgspec

from arcaeon_instrument._internal.recording.call import Call
from arcaeon_instrument._internal.recording.events import ABSENT, Outcome
from arcaeon_instrument._internal.recording.notes import UNREADABLE, PausedCall, opaque_name
from arcaeon_instrument._internal.recording.recorder import Recorder
from arcaeon_instrument._internal.recording.scope import EMPTY
from arcaeon_instrument._internal.store.locks import locked
from arcaeon_instrument.errors import ArcaeonError, DeniedError, InvalidInputError

MAX_EVENT_BYTES = 256 << 20

_EVENTS_OF_A_TOOL_THAT_RAN = ("PostToolUse", "PostToolUseFailure")
_END_EVENTS = (*_EVENTS_OF_A_TOOL_THAT_RAN, "PermissionDenied")
_SESSION_ID = rb'"session_id"\s*:\s*"([^"]*)"'
_LONGEST_DURATION_MS = 1e10
_REPEAT_NS = 120 * 10**9  # The copies of one event arrive within this time.

# Claude Code gives no code for a refusal, only the text that it showed to the model. The first match counts.
# A tool's own output comes in the same field, so single words such as "permission" prove nothing. Nor does
# anything after the first line, or in the output of a failed command or the numbered lines of a file.
_REFUSALS = {
    "unknown_tool": r"<tool_use_error>.{0,20}No such tool",
    "rejected": r"The user doesn't want to",
    "refused": (
        r"(<tool_use_error>)?(Permission (to|for) (use|read|this) |(Hook )?PreToolUse:\S+ (hook|denied))"
        r"|<tool_use_error>.{0,2000}?(denied|permission)"
        r"|(?!Exit code|\s*\d+[\t→]).{0,2000}?"
        r"( has been denied| requires? approval| haven't granted it yet| was blocked\. For security)"
    ),
    "cancelled": r"<tool_use_error>(Cancelled|Sibling tool call)",
    "invalid_arguments": r"<tool_use_error>",
}


class _ToolUse(msgspec.Struct, kw_only=True):
    tool_name: str = ""
    tool_use_id: str | None = None
    tool_input: Any = ABSENT
    tool_response: Any = ABSENT


class _Event(_ToolUse, kw_only=True):
    hook_event_name: str
    session_id: str = ""
    error: Any = ABSENT
    reason: Any = ABSENT
    is_interrupt: bool | None = None
    duration_ms: float | None = None
    agent_type: str | None = None
    agent_id: str | None = None
    model: Any = None
    tool_calls: list[_ToolUse] = []


class _Note(msgspec.Struct):
    """This is what the store remembers of a call. It holds no content."""

    call: str
    at_ns: int  # This is the time of the last change.
    arguments: str  # This is a salted digest of the masked arguments, under the subject key.
    state: Literal["started", "denied", "ended", "listed"] = "started"  # `PostToolBatch` makes it "listed".
    process: str = ""  # This is the process id of the Claude Code that sent the event.

    @property
    def is_fresh(self) -> bool:
        """Whether the event that changed this note may be the one that is handled now."""
        return self.process == _claude_process() and abs(time.time_ns() - self.at_ns) < _REPEAT_NS


class _SessionFiles:
    """A session's own folder in the temporary folder, with its lock and the marks of calls that ran.

    Only its user can open it. Others could otherwise hold the lock, add marks, or watch its calls.
    """

    def __init__(self, namespace: str, store: str, session_id: str) -> None:
        # `tempfile` would choose the same folder, but importing it takes as long as recording a call.
        named = (os.environ.get(name, "") for name in ("TMPDIR", "TEMP", "TMP"))
        name = f"arcaeon-hook-{opaque_name(_user_id(), namespace, session_id, length=24)}"
        self._folder = Path(next(filter(os.path.isdir, named), "/tmp"), name)
        self._store = store

    def lock(self) -> AbstractContextManager[None]:
        return locked(self._own_folder() / "lock")

    def mark(self, use: _ToolUse | None) -> None:
        """Note that a call ran. None stands for any call of the session."""
        with suppress(OSError):
            self._mark_of(use).touch(0o600)

    def unmark(self, use: _ToolUse) -> None:
        if use.tool_use_id:  # Calls that have no id share one mark.
            with suppress(OSError):
                self._mark_of(use).unlink()

    def may_have_run(self, use: _ToolUse) -> bool:
        try:
            return self._mark_of(use).exists() or self._mark_of(None).exists()
        except OSError:
            return True  # No mark could be made either.

    def remove_all(self) -> None:
        with suppress(OSError):
            for path in self._own_folder().iterdir():
                path.unlink(missing_ok=True)
            self._folder.rmdir()

    def _mark_of(self, use: _ToolUse | None) -> Path:
        return self._own_folder() / opaque_name(self._store, use and f"ran {use.tool_use_id}", length=24)

    def _own_folder(self) -> Path:
        with suppress(FileExistsError):
            self._folder.mkdir(0o700)
        found = self._folder.lstat()
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != _user_id():
            raise PermissionError(f"{self._folder} is not this user's own folder")
        return self._folder


def _user_id() -> int:
    """Windows reports 0 as the owner of every file, and gives each user a temporary folder of their own."""
    return 0 if sys.platform == "win32" else os.geteuid()


def take_event(data: bytes, namespace: str, store: str, open_recorder: Callable[[], Recorder]) -> None:
    """Record one event, given as JSON. If this raises, the event's tool must not run.

    `open_recorder` gives the recorder for `namespace` in `store`. It may fail, so the mark comes before it.
    """
    try:
        event = _parse(data)
    except InvalidInputError:
        if found := re.search(_SESSION_ID, data):
            _SessionFiles(namespace, store, found[1].decode(errors="replace")).mark(None)
        raise
    files = _SessionFiles(namespace, store, event.session_id)
    if event.hook_event_name in _EVENTS_OF_A_TOOL_THAT_RAN:
        files.mark(event)
    with ExitStack() as turn:
        if event.hook_event_name == "SessionEnd":
            turn.callback(files.remove_all)
        session = _Session(open_recorder(), event, files)
        with suppress(OSError):  # Without the lock, the worst result is a call that is recorded twice.
            turn.enter_context(files.lock())
        if event.hook_event_name == "PreToolUse":
            session.start()
        elif event.hook_event_name in _END_EVENTS:
            session.end()
        elif event.hook_event_name == "PostToolBatch":
            for use in event.tool_calls:
                session.account_for(use)
        elif event.hook_event_name == "SessionEnd":
            session.forget_ended_calls()


class _Session:
    """This handles one event of a session.

    A call's note is found by its tool and its id. If it has no id, its arguments take that place. Two such
    calls look like one event that came twice, so both are recorded.
    """

    def __init__(self, recorder: Recorder, event: _Event, files: _SessionFiles) -> None:
        self._recorder = recorder
        self._files = files
        self._event = event
        self._notes = recorder.store.key_values("hooks")
        self._prefix = f"{opaque_name(recorder.namespace, event.session_id, length=24)}-"

    def start(self) -> None:
        event = self._event
        note = self._read_note(event) if event.tool_use_id else None
        is_repeat = note is not None and note.is_fresh and self._has_arguments_of(note, event)
        paused = None
        if note and is_repeat and note.state == "denied":
            raise DeniedError(f"{event.tool_name} did not run: the policy denies it.", None)
        if note and note.state == "started":
            if is_repeat and not self._objects_to(event):
                return
            # Another hook deferred the call, and the session has now been resumed.
            paused = self._finish(note, event, Outcome("paused", duration_ns=1)).paused
        call = self._describe(event, resumes=paused)
        try:
            call.start()
        except DeniedError:
            self._write_note(event, call, "denied")
            raise
        self._write_note(event, call, "started")

    def end(self) -> None:
        event = self._event
        outcome = _outcome_of(event)
        note = self._read_note(event)
        if note and note.state == "started":
            call = self._finish(note, event, outcome)
        elif note and self._is_repeated_end(note):
            return
        else:
            milliseconds = min(max(0, event.duration_ms or 0), _LONGEST_DURATION_MS)  # This turns NaN into 0.
            outcome.duration_ns = int(milliseconds * 1e6)
            call = self._describe(event)
            call.end(outcome)
        self._recorder.flush()
        self._write_note(event, call, "ended")

    def account_for(self, use: _ToolUse) -> None:
        """Record a call of a finished turn, unless an earlier event has ended it."""
        note = self._read_note(use)
        if note and note.state == "listed" and self._has_arguments_of(note, use):
            return
        if note and note.state in ("ended", "denied"):
            self._write_note(use, note.call, "listed")
            self._files.unmark(use)
            return
        reason = None if self._files.may_have_run(use) else refusal_in(use.tool_response)
        outcome = Outcome("not_run", error=use.tool_response, reason=reason)
        if note and note.state == "started":
            if not reason:
                return  # The tool may have run while its end could not be recorded, so it stays unfinished.
            call = self._finish(note, use, outcome)
        else:
            call = self._describe(use, tool_exists=reason != "unknown_tool")
            if reason:
                call.end(outcome)
            else:
                call.observe()
        self._recorder.flush()
        self._write_note(use, call, "listed")

    def forget_ended_calls(self) -> None:
        """Remove the session's notes. Those of open calls stay, since a deferred call is resumed later."""
        for name in self._notes.names():
            if name.startswith(self._prefix):
                note = self._read_note_named(name)
                if not note or note.state != "started":
                    self._notes.remove(name)

    def _describe(self, use: _ToolUse, resumes: PausedCall | None = None, tool_exists: bool = True) -> Call:
        if not use.tool_name:
            raise InvalidInputError("the event has no tool_name")
        event = self._event
        notes = {"agent": event.agent_type, "agent_id": event.agent_id}
        return self._recorder.call(
            use.tool_name,
            use.tool_input,
            via="hook",
            tool_call_id=use.tool_use_id,
            model=event.model if type(event.model) is str else None,
            conversation=event.session_id or None,
            notes={name: value for name, value in notes.items() if value},
            tool_exists=tool_exists,
            remote=True,
            resumes=resumes,
        )

    def _finish(self, note: _Note, use: _ToolUse, outcome: Outcome) -> Call:
        """Give `outcome` to a call that another process started."""
        if outcome.status != "paused":
            outcome.duration_ns = max(1, time.time_ns() - note.at_ns)
            if outcome.status != "not_run" and not self._has_arguments_of(note, use):
                outcome.notes = {"ran_with": use.tool_input}  # Someone changed them after the start.
        call = self._describe(use)
        call.reopen(note.call)
        call.end(outcome)
        return call

    def _is_repeated_end(self, note: _Note) -> bool:
        event = self._event
        if not event.tool_use_id:
            return False
        if note.state == "denied":
            return event.hook_event_name == "PermissionDenied"
        return self._has_arguments_of(note, event)

    def _objects_to(self, use: _ToolUse) -> bool:
        """Say whether this hook's policy stops a call. The hook that started the call may have had none."""
        return self._recorder.internal.would_deny(self._describe(use).request, EMPTY)

    # Notes

    def _read_note(self, use: _ToolUse) -> _Note | None:
        return self._read_note_named(self._name_of(use))

    def _read_note_named(self, name: str) -> _Note | None:
        try:
            return msgspec.json.decode(self._notes.read(name) or b"", type=_Note)
        except UNREADABLE:
            return None

    def _write_note(
        self, use: _ToolUse, call: Call | str, state: Literal["started", "denied", "ended", "listed"]
    ) -> None:
        """Remember a call. If that fails, its next event is recorded as a call of its own."""
        if self._recorder.internal.is_behind:
            return  # The call's row is not in the ledger, and this process is about to exit.
        call_id = call if isinstance(call, str) else call.execution.id
        note = _Note(call_id, time.time_ns(), self._digest_of(use, call_id), state, _claude_process())
        with suppress(OSError, ArcaeonError):
            self._notes.write(self._name_of(use), msgspec.json.encode(note))

    def _name_of(self, use: _ToolUse) -> str:
        return self._prefix + opaque_name(
            use.tool_name, use.tool_use_id or self._digest_of(use, ""), length=24
        )

    def _has_arguments_of(self, note: _Note, use: _ToolUse) -> bool:
        return note.arguments == self._digest_of(use, note.call)

    def _digest_of(self, use: _ToolUse, salt: str) -> str:
        arguments = None if use.tool_input is ABSENT else use.tool_input
        masked = msgspec.json.decode(self._recorder.internal.encode({"arguments": arguments}))
        # Notes are not encrypted. Without a key in the digest, a short command could be guessed from one.
        key = b""
        with suppress(OSError, ArcaeonError):
            key = self._recorder.store.subject_key() or b""
        text = msgspec.json.encode(masked, order="sorted")
        return hmac.new(
            key, b"hook note\n%b\n%b" % (salt.encode(errors="replace"), text), "sha256"
        ).hexdigest()[:24]


def _claude_process() -> str:
    return os.environ.get("CLAUDE_PID", "")


def _outcome_of(event: _Event) -> Outcome:
    if event.hook_event_name == "PermissionDenied":
        return Outcome("not_run", error=event.reason, reason="refused")
    if event.hook_event_name == "PostToolUseFailure":
        return Outcome("cancelled" if event.is_interrupt else "error", error=event.error)
    return Outcome("ok", event.tool_response)


def refusal_in(response: Any) -> str | None:
    """Return the reason why a call never ran, if `response` reads like a refusal."""
    if type(response) is not str:
        return None
    return next((reason for reason, pattern in _REFUSALS.items() if re.match(pattern, response)), None)


def _parse(data: bytes) -> _Event:
    if len(data) > MAX_EVENT_BYTES:
        raise InvalidInputError(f"the event is larger than {MAX_EVENT_BYTES >> 20} MiB")
    try:
        # JavaScript may cut text in the middle of a character, which only Python's parser accepts.
        return msgspec.convert(json.loads(data.decode("utf-8-sig", "replace")), _Event)
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise InvalidInputError(f"standard input is not a hook event: {error}") from None
