"""A span as it arrives, and the note that is kept of it."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import msgspec

from arcaeon_instrument.ledger.entries import Status
from arcaeon_instrument.recording.scope import EMPTY, Scope

# A `step` is part of an agent, and the agent itself when nothing encloses it.
Role = Literal["tool", "mcp_client", "mcp_server", "model", "agent", "step", "other"]
CALLS: frozenset[Role] = frozenset({"tool", "mcp_client", "mcp_server"})
MCP: frozenset[Role] = frozenset({"mcp_client", "mcp_server"})

Attributes = Mapping[str, Any]


class Span(msgspec.Struct, gc=False):
    trace_id: int
    span_id: int
    parent_id: int
    name: str
    emitter: str  # the instrumentation scope
    attributes: Attributes
    start_ns: int
    end_ns: int = 0
    failed: bool = False
    message: str = ""
    events: Sequence[tuple[str, Attributes]] = ()
    is_server: bool = False
    parent_is_remote: bool | None = None  # None if the sender does not say
    resource: Attributes = {}
    longest_value: int | None = None  # the attribute limit, where it is known


class Note(msgspec.Struct, omit_defaults=True, gc=False):
    span_id: int
    parent_id: int
    start_ns: int
    end_ns: int
    role: Role = "other"
    name: str = ""  # of the tool or the agent
    voice: int = 0  # tells two descriptions of one call from two calls
    status: Status = "ok"
    scope: Scope = EMPTY
    values: dict[str, Any] = {}  # all that is content
    tool_call_id: str | None = None
    schema_hash: str | None = None
    schemas: dict[str, str] = {}  # of the tools that a model was offered
    came_over_mcp: bool = False
    usage: tuple[int | None, float | None] | None = None  # tokens and cost
    # For a span that was received:
    is_top: bool | None = False  # whether its trace has nothing above it in its process; None if unknown
    service: str = ""
    pseudonym: str | None = None  # in place of a subject that may not be kept
    received: float = 0
    was_overdue: bool = False  # it has waited its time for the root
