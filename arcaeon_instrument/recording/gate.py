"""A recorder's policy: its verdicts as rows spell them, its own row, and the error that stops a tool."""

import os
import sys
from contextlib import suppress
from functools import cache

import msgspec

from arcaeon_instrument.errors import ArcaeonError, DeniedError
from arcaeon_instrument.ledger import clock
from arcaeon_instrument.ledger.canonical import Row
from arcaeon_instrument.ledger.entries import Entry
from arcaeon_instrument.masking import Copier
from arcaeon_instrument.policy.policy import UNKNOWN, CallPolicy, Verdict
from arcaeon_instrument.policy.recorded import judge_recorded
from arcaeon_instrument.recording.call import Call
from arcaeon_instrument.recording.channel import Channel
from arcaeon_instrument.recording.events import ABSENT, Outcome, Request
from arcaeon_instrument.recording.execution import Execution, Record


class Gate:
    def __init__(self, policy: CallPolicy) -> None:
        self.policy = policy
        self._announced: dict[str, str] = {}  # by namespace: the day

    def judge(self, principal: str, request: Request, *, is_masked: bool = False) -> Verdict:
        arguments = UNKNOWN if request.arguments is ABSENT else request.arguments
        if is_masked:
            return judge_recorded(self.policy, principal, request.tool, request.schema_hash, arguments)
        try:
            return self.policy.judge(principal, request.tool, request.schema_hash, arguments)
        except (ValueError, TypeError):  # limits apply to an object as it is recorded
            return self.policy.judge(
                principal, request.tool, request.schema_hash, Copier(bytes).copy(arguments)
            )

    def enforce(
        self, verdict: Verdict, execution: Execution, tool: str, record: Record | None, *, is_new: bool
    ) -> None:
        """The first observer that can stop a call decides, for each policy. A doubt is a denial."""
        if isinstance(record, Call):
            if self.policy.digest in record.gates:
                return
            record.gates += (self.policy.digest,)
            if not is_new and (len(record.gates) == 1 or verdict.verdict != "allowed"):
                record.judged_again(self.block(verdict))
        if self.policy.enforces and verdict.verdict != "allowed":
            denial = self._denial(tool, verdict)
            if is_new and isinstance(record, Call):
                record.note()
            execution.end(Outcome("denied", error=str(denial)))
            raise denial

    def block(self, verdict: Verdict) -> Row:
        return {"digest": self.policy.digest, "rule": verdict.rule, "verdict": verdict.verdict}

    def announce(self, channel: Channel) -> None:
        """Once a day in each ledger, so that erasing old days leaves every remaining call its policy."""
        day = clock.now()[:10]
        if self._announced.get(channel.namespace) == day:
            return
        self._announced[channel.namespace] = day
        shelf, name = channel.store.shelf("policies"), channel.namespace

        def state() -> bytes:
            return f"{self.policy.digest} {day} {channel.store.newest(channel.namespace)}\n".encode()

        with suppress(OSError, ArcaeonError):
            if shelf.read(name) == state():  # a hook is a new process for every call
                return
        row = {"op": "policy", "digest": self.policy.digest}
        channel.write_or_hold(
            [Entry(row, msgspec.json.encode({"text": self.policy.text}), salt=os.urandom(16).hex())]
        )
        with suppress(OSError, ArcaeonError):
            if not channel.is_behind:
                channel.flush()
                shelf.write(name, state())

    def _denial(self, tool: str, verdict: Verdict) -> DeniedError:
        rule = f" (rule {verdict.rule!r})" if verdict.rule else ""
        message = f"{tool} did not run: policy {self.policy.version} denies it, since {verdict.why}{rule}."
        tool_node = sys.modules.get("langgraph.prebuilt.tool_node")
        return _denial_type(getattr(tool_node, "ToolInvocationError", None))(message, verdict.rule)


def gate_for(path: str | os.PathLike[str] | None) -> Gate | None:
    return None if path is None else Gate(CallPolicy.read(path))


@cache
def _denial_type(told_to_the_model: type[Exception] | None) -> type[DeniedError]:
    """LangGraph lets an agent carry on after one kind of error only, so this has to be that kind too."""
    return type("DeniedError", (DeniedError, told_to_the_model), {}) if told_to_the_model else DeniedError
