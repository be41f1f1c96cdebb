"""Deciding which calls the spans of a trace stand for.

This is the one place where spans become calls. The processor, the exporter and the receiver each put
their spans in a tree of `Node`s, and then ask it the same questions:

- Which spans describe the same call? `assign_call` answers for one span, and `find_calls` for a tree.
- What was asked, for whom, and what came of it? See `SpanCall.request` and `SpanCall.outcome`.
- Which call and which run is it part of? See `Node.enclosing_call` and `Node.agent`.
- Which tokens count, and which are repeats? See `token_usage`.

The processor links each node as its span starts. For finished spans, `build_tree` finds the parents.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import takewhile
from operator import attrgetter
from typing import Any

from arcaeon_instrument._internal.adapters.otel.spans import ParsedSpan, TokensAndCost
from arcaeon_instrument._internal.adapters.otel.vocabularies import (
    AGENT_ROLES,
    CALL_ROLES,
    MCP_ROLES,
    PARTS_OF_A_CALL,
)
from arcaeon_instrument._internal.recording.blocks import Block
from arcaeon_instrument._internal.recording.events import ABSENT, VIA_SPANS, Outcome, Request
from arcaeon_instrument._internal.recording.execution import Execution
from arcaeon_instrument._internal.recording.runs import Run
from arcaeon_instrument._internal.recording.scope import EMPTY, PRIVATE_FIELDS, Scope

# Two start times this close are the same. A copy of a span may have been through a float, and rows have
# only microseconds.
SAME_START_NS = 100_000
_MAX_ANCESTORS = 256  # This limit keeps a deep trace as cheap as a wide one.

_start_of = attrgetter("span.start_ns")


class Node:
    """This is a span's place in its trace."""

    def __init__(self, span: ParsedSpan, trace_id: int = 0, ambient: Block | None = None) -> None:
        self.span = span
        self.trace_id = trace_id
        self.ambient = ambient  # The span started in this block, if it ran in this process.
        self.run: Run | None = None  # Only the processor knows a span's run while it is open.
        self.parent: Node | None = None
        self.call: SpanCall | None = None
        self.schemas: dict[str, str] | None = None  # These come from the model spans inside it.
        self.providers: tuple[object, ...] = ()  # So do these. Two are enough to show that they differ.
        self.has_counted_tokens = False
        self.has_tokens_inside = False
        self.uncounted_models: list[Node] | None = None  # These model spans inside it gave no tokens.

    def ancestors(self) -> Iterator["Node"]:
        """Yield the spans around this one, the innermost first."""
        node = self.parent
        for _ in range(_MAX_ANCESTORS):
            if node is None:
                return
            yield node
            node = node.parent

    def agent(self) -> "Node | None":
        """Return the outermost span of the agent that this span is part of. That span stands for the run."""
        outermost = self if self.span.role in AGENT_ROLES else None
        for node in self.ancestors():
            if node.span.role in AGENT_ROLES:
                outermost = node
        return outermost

    def enclosing_call(self) -> "SpanCall | None":
        return next((node.call for node in self.ancestors() if node.call), None)

    def inherited_scope(self) -> Scope:
        """Return the scope that the spans around this one declare. The innermost value wins."""
        scope = EMPTY
        for node in self.ancestors():
            scope = scope.over(node.span.scope)
        return scope

    def share_schemas(self) -> None:
        """Pass a model's schemas and provider up to its agent, since tool spans are beside the model's."""
        if self.span.role == "model" and (provider := self.span.values.get("provider")):
            for node in (self, *self.ancestors()):
                if node.span.role in CALL_ROLES:
                    break
                if provider not in node.providers:
                    node.providers = (*node.providers[:1], provider)
                if node.span.role == "agent":
                    break
        if self.span.schemas:
            for node in (self, *self.ancestors()):
                node.schemas = self.span.schemas
                if node.span.role == "agent":
                    return


class SpanCall:
    """This is one call, with the spans that describe it, the outermost first.

    There are several spans when, for example, an agent, its MCP client and the server each make one.
    """

    __slots__ = ("execution", "first", "nodes", "was_repeated")

    def __init__(self, node: Node) -> None:
        self.first = node
        self.nodes = [node]
        self.was_repeated = False
        self.execution: Execution | None = None  # This is set once the call is recorded in this process.
        node.call = self

    def merge(self, node: Node) -> bool:
        """Add an inner span if it describes this same call, and say whether it did."""
        if not _may_be_one_call(self.first.span, node.span):
            return False
        if any(known.span.emitter_hash == node.span.emitter_hash for known in self.nodes):
            # This is a retry or a recursion, so the first attempt's failure is not this call's failure.
            self.was_repeated = True
            return False
        self.nodes.append(node)
        node.call = self
        return True

    def request(self) -> Request:
        """Return what the tool was asked, and for whom. Where the call's spans differ, the outermost wins."""
        first = self.first
        spans = [node.span for node in self.nodes]
        main = next((span for span in spans if span.role != "mcp_client"), first.span)
        request = Request(
            main.name, VIA_SPANS, ambient=first.ambient, run=first.run, at_ns=first.span.start_ns
        )
        request.trace_id = first.trace_id
        request.span_id = main.span_id
        request.scope = first.inherited_scope()
        for span in reversed(spans):
            request.arguments = span.values.get("arguments", request.arguments)
            request.model = span.values.get("model", request.model)
            request.tool_call_id = span.tool_call_id or span.values.get("tool_call_id", request.tool_call_id)
            request.schema_hash = span.schema_hash or request.schema_hash
            request.scope = span.scope.over(request.scope)
        self._inherit_into(request)
        return request

    def _inherit_into(self, request: Request) -> None:
        """Add the values that may also come from a span around the call. The nearest span wins."""
        has_subject = False
        providers: tuple[object, ...] = ()
        for node in (*self.nodes, *self.first.ancestors()):
            span = node.span
            if request.conversation is None:
                request.conversation = span.values.get("conversation")
            if request.host_run_id is None:
                request.host_run_id = span.values.get("host_run_id")
            if span.scope.agent_version and not request.scope.agent_version:
                request.scope = request.scope._replace(agent_version=span.scope.agent_version)
            providers = providers or node.providers
            if request.schema_hash is None and node.schemas and node.call is not self:
                request.schema_hash = node.schemas.get(request.tool)
            # A received span has part of its scope among its masked values, and may have only pseudonyms.
            if private := {name: span.values[name] for name in PRIVATE_FIELDS if name in span.values}:
                request.scope = request.scope.over(Scope(**private))
            if span.pseudonyms and not has_subject:
                request.pseudonyms = span.pseudonyms
                request.scope = request.scope._replace(subjects=None)
            has_subject = has_subject or bool(span.pseudonyms or span.scope.subjects)
        # Some frameworks give their own name as the provider in a tool's span, so a model's span comes first.
        # If an agent's models have several providers, no span says which of them asked for this call.
        request.provider = providers[0] if len(providers) == 1 else None
        if not providers:
            request.provider = self.first.span.values.get("provider")

    def outcome(self) -> Outcome:
        """Return how the call ended. It failed if any of its spans did, unless it was tried again."""
        own = self.first.span
        status = own.status
        values = own.values
        if not self.was_repeated:
            for node in self.nodes[1:]:
                if status == "ok":
                    status = node.span.status
                values = {**node.span.values, **values}
        result = values.get("result", ABSENT)
        duration_ns = max(1, own.end_ns - own.start_ns)
        notes: dict[str, Any] = {name: values[name] for name in ("error_type", "absent") if name in values}
        if status not in ("error", "cancelled"):
            return Outcome(status, result, duration_ns=duration_ns, notes=notes)
        # What a failed tool gave back is not a result. It is the text that the model was shown.
        error = values.get("error", result)
        if result is not ABSENT and result != error:
            notes["output"] = result
        return Outcome(status, error=error, duration_ns=duration_ns, notes=notes)


def _may_be_one_call(outer: ParsedSpan, inner: ParsedSpan) -> bool:
    if outer.tool_call_id and inner.tool_call_id and outer.tool_call_id != inner.tool_call_id:
        return False
    if outer.name == inner.name or inner.name in PARTS_OF_A_CALL:
        return True
    # MCP clients put the server's name before the tool's. Such a match is weak, so the arguments must agree.
    is_mcp = outer.role in MCP_ROLES or inner.role in MCP_ROLES
    if not (is_mcp and outer.name.endswith(tuple(separator + inner.name for separator in "_-./:"))):
        return False
    arguments = [span.values["arguments"] for span in (outer, inner) if "arguments" in span.values]
    return len(arguments) < 2 or bool(arguments[0] == arguments[1])


def assign_call(node: Node) -> SpanCall:
    """Return the call of a tool span: the enclosing call if the span describes that again, or a new one."""
    for outer in node.ancestors():
        if outer.call and outer.call.merge(node):
            return outer.call
        if outer.call or outer.span.role in ("agent", "model"):
            break
    return SpanCall(node)


def find_calls(tree: list[Node]) -> list[SpanCall]:
    """Return the calls in a tree from `build_tree`, each before the calls inside it."""
    calls = []
    for node in tree:
        node.share_schemas()
        if node.span.role in CALL_ROLES:
            call = assign_call(node)
            if call.first is node:
                calls.append(call)
    return calls


def token_usage(node: Node, uncounted_models: set[Any]) -> TokensAndCost | None:
    """Return the usage that an ended span adds to its run. Call this for children before their parents.

    Parents often repeat their children's tokens, so only the innermost count is used. A model span with
    no count stays in the run's `uncounted_models` until a span around it gives a total.
    """
    usage = node.span.usage
    if node.has_tokens_inside or (usage is None and node.span.role != "model"):
        return None
    # The spans around a tool do not repeat the tokens of a sub-agent inside it.
    around = list(takewhile(lambda outer: outer.span.role not in CALL_ROLES, node.ancestors()))
    if any(outer.has_counted_tokens for outer in around):
        return None
    if usage is None:
        uncounted_models.add(node)
        for outer in around:
            outer.uncounted_models = outer.uncounted_models or []
            outer.uncounted_models.append(node)
        return None
    uncounted_models.difference_update(node.uncounted_models or ())
    node.has_counted_tokens = True
    for outer in around:
        outer.has_tokens_inside = True
    return usage


# Finding parents. A program that seeds `random` repeats its span ids, so a span is identified by its id
# together with its start time, and times decide between parents that have the same id.


def build_tree(nodes: list[Node]) -> list[Node]:
    """Link new nodes to their parents. Return each span once, parents first and otherwise by start time."""
    if len(nodes) == 1:
        return nodes
    parents = _find_parents(nodes)
    children: dict[Node | None, list[Node]] = defaultdict(list)
    for node, parent in reversed(parents.items()):
        children[parent].append(node)
    ordered: dict[Node, None] = {}
    # Spans that are their own ancestors cannot be reached from a root. The earliest then becomes one.
    for root in (*reversed(children[None]), *parents):
        stack = [] if root in ordered else [root]
        while stack:
            node = stack.pop()
            ordered[node] = None
            for child in children.get(node, ()):
                if child not in ordered:
                    child.parent = node
                    stack.append(child)
    return list(ordered)


def _find_parents(nodes: list[Node]) -> dict[Node, Node | None]:
    """Return the parent of each distinct span, in order of start time."""
    by_id = _group_by_id(nodes)
    distinct = [node for same_id in by_id.values() for node in same_id]
    distinct.sort(key=attrgetter("span.start_ns", "span.span_id"))
    if len(distinct) == len(by_id):
        return {node: by_id.get(node.span.parent_id, (None,))[0] for node in distinct}
    parents = {}
    repeats: Counter[tuple[int, int]] = Counter()
    for node in distinct:
        ids = (node.span.span_id, node.span.parent_id)
        candidates = by_id.get(node.span.parent_id, [])
        is_repeated = len(by_id[node.span.span_id]) > 1
        parents[node] = _choose_parent(node, candidates, repeats[ids], is_repeated=is_repeated)
        repeats[ids] += 1
    return parents


def _group_by_id(nodes: list[Node]) -> dict[int, list[Node]]:
    """Return the distinct spans that have each id, in order of start time.

    Of two copies of a span, the later in `nodes` is kept, since the earlier may have dropped its content.
    """
    by_id: dict[int, list[Node]] = {}
    for node in nodes:
        span = node.span
        same_id = by_id.setdefault(span.span_id, [])
        index = bisect_right(same_id, span.start_ns + SAME_START_NS, key=_start_of) if same_id else 0
        if index and same_id[index - 1].span.start_ns >= span.start_ns - SAME_START_NS:
            span.start_ns = same_id[index - 1].span.start_ns  # A call id may have been derived from it.
            span.values_written = same_id[index - 1].span.values_written
            same_id[index - 1] = node
        else:
            same_id.insert(index, node)
    return by_id


def _choose_parent(child: Node, candidates: list[Node], position: int, *, is_repeated: bool) -> Node | None:
    """Return the candidate that was open when the child started.

    `position` counts the earlier spans with the child's ids. If several candidates were open, the nth
    such child goes with the nth candidate.
    """
    start_ns = child.span.start_ns
    begun = bisect_right(candidates, start_ns + SAME_START_NS, key=_start_of)
    for index in (position, begun - 1, begun - 2):
        if 0 <= index < begun:
            candidate = candidates[index]
            if candidate is not child and start_ns <= candidate.span.end_ns + SAME_START_NS:
                return candidate
    if child.span.role not in MCP_ROLES:
        return None
    # An MCP server has a clock of its own, so its span may seem to start outside its parent.
    near = candidates[position : position + 1] if is_repeated else candidates[max(0, begun - 1) : begun + 1]
    others = (candidate for candidate in near if candidate is not child)
    return min(others, key=lambda candidate: abs(candidate.span.start_ns - start_ns), default=None)
