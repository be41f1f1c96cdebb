"""What spans say together: which are one call, whose run that is, and which tokens are repeats."""

from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from arcaeon_instrument.adapters.spans.notes import CALLS, MCP, Note
from arcaeon_instrument.adapters.spans.parents import with_parents
from arcaeon_instrument.recording.events import ABSENT, Outcome, Request

_DEEPEST = 256  # ancestors past this are not consulted, so that a deep trace costs no more than a wide one
_OUTCOME_NOTES = ("error_type", "absent")


class Node:
    __slots__ = ("call", "is_counted", "is_covered", "note", "parent", "schemas", "silent")

    def __init__(self, note: Note, parent: "Node | None") -> None:
        self.note, self.parent = note, parent
        self.call: SpanCall | None = None
        self.schemas: dict[str, str] | None = None  # from model spans inside it
        self.is_counted = False  # its own tokens
        self.is_covered = False  # by tokens that were counted inside it
        self.silent: list[Node] | None = None  # model spans inside it that gave no tokens

    def ancestors(self) -> Iterator["Node"]:
        node = self.parent
        for _ in range(_DEEPEST):
            if node is None:
                return
            yield node
            node = node.parent

    def agent(self) -> "Node | None":
        """The outermost span of the agent that this one is part of."""
        found = self if self.note.role in ("agent", "step") else None
        for node in self.ancestors():
            found = node if node.note.role in ("agent", "step") else found
        return found

    def enclosing_call(self) -> "SpanCall | None":
        return next((node.call for node in self.ancestors() if node.call), None)

    def share_schemas(self) -> None:
        """A model's span is a sibling or a cousin of the tools that it was offered."""
        for node in (self, *self.ancestors()) if self.note.schemas else ():
            node.schemas = self.note.schemas
            if node.note.role == "agent":
                return


class SpanCall:
    """The spans that describe one call, the outermost first."""

    __slots__ = ("execution", "first", "nodes", "was_repeated")

    def __init__(self, node: Node) -> None:
        self.first, self.nodes = node, [node]
        self.was_repeated = False
        self.execution: Any = None
        node.call = self

    def takes(self, node: Node) -> bool:
        """Take in a span that describes this call again, as an MCP client's and server's do."""
        new, own = node.note, self.first.note
        is_mcp = new.role in MCP or own.role in MCP
        # Clients put the server's name before a tool's.
        if not (own.name == new.name or (is_mcp and own.name.endswith(tuple(_prefixed(new.name))))):
            return False
        asked = [each.values["arguments"] for each in (own, new) if "arguments" in each.values]
        if own.name != new.name and len(asked) == 2 and asked[0] != asked[1]:
            return False
        if own.tool_call_id and new.tool_call_id and own.tool_call_id != new.tool_call_id:
            return False
        if any(each.note.voice == new.voice for each in self.nodes):
            # A retry or a recursion, so the first attempt's failure is not this call's.
            self.was_repeated = True
            return False
        self.nodes.append(node)
        node.call = self
        return True

    def request(self, trace_id: int) -> Request:
        notes = [node.note for node in self.nodes]
        main = next((note for note in notes if note.role != "mcp_client"), notes[0])
        request = Request(main.name, "otel", at_ns=notes[0].start_ns, trace_id=trace_id, span_id=main.span_id)
        for note in reversed(notes):
            request.arguments = note.values.get("arguments", request.arguments)
            request.conversation = note.values.get("conversation", request.conversation)
            request.model = note.values.get("model", request.model)
            request.tool_call_id = note.tool_call_id or note.values.get("tool_call_id", request.tool_call_id)
            request.schema_hash = note.schema_hash or request.schema_hash
            request.scope = note.scope.over(request.scope)
        for node in self.first.ancestors():
            if request.conversation is None:
                request.conversation = node.note.values.get("conversation")
            if request.schema_hash is None and node.schemas:
                request.schema_hash = node.schemas.get(main.name)
        return request

    def outcome(self) -> Outcome:
        own = self.first.note
        status, values = own.status, own.values
        if len(self.nodes) > 1 and not self.was_repeated:
            for node in self.nodes[1:]:
                status = node.note.status if status == "ok" else status
                values = {**node.note.values, **values}
        outcome = Outcome(status, values.get("result", ABSENT), duration_ns=max(1, own.end_ns - own.start_ns))
        outcome.notes = {name: values[name] for name in _OUTCOME_NOTES if name in values}
        if status in ("error", "cancelled"):
            # What a failed tool gave back is what the model was told, not a result.
            outcome.error, told, outcome.result = values.get("error", outcome.result), outcome.result, ABSENT
            if told is not ABSENT and told != outcome.error:
                outcome.notes["output"] = told
        return outcome


def _prefixed(name: str) -> Iterator[str]:
    return (separator + name for separator in "_-./:")


def call_of(node: Node) -> SpanCall:
    """The enclosing call if this span describes it again, or else a new one."""
    for outer in node.ancestors():
        if outer.call:
            return outer.call if outer.call.takes(node) else SpanCall(node)
        if outer.note.role in ("agent", "model"):
            break
    return SpanCall(node)


def tally(node: Node, silent: set[Any]) -> tuple[int | None, float | None] | None:
    """The usage to add as a span ends. `silent` keeps the model spans whose tokens are still unknown.

    Parents repeat their children's tokens, so the innermost report counts. A tool starts afresh.
    """
    usage = node.note.usage
    if node.is_covered or (usage is None and node.note.role != "model"):
        return None
    around = list(takewhile(lambda outer: outer.note.role not in CALLS, node.ancestors()))
    if any(outer.is_counted for outer in around):
        return None
    if usage is None:
        silent.add(node)
        for outer in around:
            outer.silent = outer.silent or []
            outer.silent.append(node)
        return None
    silent.difference_update(node.silent or ())
    node.is_counted = True
    for outer in around:
        outer.is_covered = True
    return usage


def in_tree_order(notes: list[Note]) -> list[Node]:
    """Parents first, and otherwise by start. Spans whose parents form a loop are given too."""
    if len(notes) == 1:
        return [Node(notes[0], None)]
    pairs = with_parents(notes)
    children: dict[int, list[Note]] = {}  # by their parent's identity
    for note, parent in reversed(pairs):
        children.setdefault(id(parent), []).append(note)
    nodes: dict[int, Node] = {}
    for top, _ in sorted(pairs, key=lambda pair: pair[1] is not None):
        stack = [] if id(top) in nodes else [Node(top, None)]
        while stack:
            node = stack.pop()
            nodes[id(node.note)] = node
            stack += (Node(each, node) for each in children.get(id(node.note), ()) if id(each) not in nodes)
    return list(nodes.values())
