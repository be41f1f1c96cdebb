"""The chains and model calls that are under way, for what they show of calls that get no callback."""

from collections import OrderedDict
from collections.abc import Mapping
from types import FrameType
from typing import Any
from uuid import UUID

from arcaeon_instrument.adapters.langchain.running import RunningTool
from arcaeon_instrument.adapters.tallies import Asked, Tally
from arcaeon_instrument.recording.execution import Execution
from arcaeon_instrument.recording.recorder import Recorder
from arcaeon_instrument.recording.runs import OwnRun, Run
from arcaeon_instrument.recording.scope import Scope, current_scope

MOST_CHAINS = 100_000  # a model call that is cancelled never reports its end


class Node:
    """A step of a graph, with the model's requests that were unanswered when it began."""

    def __init__(self, name: str, requests: dict[str, Asked], scope: Scope) -> None:
        self.name = name
        self.tally = Tally(requests, scope)
        self.unserved: list[Asked] = []  # known once it has ended
        self.left_to_subgraphs: set[str] = set()  # ids that their own nodes account for
        self.paused: list[tuple[Execution, str, BaseException]] = []  # each with its link and its interrupt


class Chain:
    def __init__(self, parent: "Chain | None", metadata: Mapping[str, Any] | None) -> None:
        self.metadata = metadata or {}
        self.ambient = current_scope()
        self.recorders: list[Recorder] = []
        self.tools: list[RunningTool] = []
        self.graph: Any = parent.graph if parent else None
        self.frame: FrameType | None = None  # that of the graph, if this chain is one
        self.run: Run | None = parent.run if parent else None
        self.own_run: OwnRun | None = None
        self.node: Node | None = parent.node if parent else None
        self.own_node: Node | None = None
        # Shared by everything under one root: the tools on offer, and which model asked for each call.
        self.offered: set[str] = parent.offered if parent else set()
        self.models: dict[object, object] = parent.models if parent else {}
        self.asked: set[str] = parent.asked if parent else set()  # the interrupts that have been recorded
        self.resumed: dict[str, tuple[str, str | None]] = parent.resumed if parent else {}  # by link
        self.resume: Any = parent.resume if parent else None  # what a person answered


chains: OrderedDict[UUID | None, Chain] = OrderedDict()


def start_chain(recorder: Recorder, run_id: UUID, details: Mapping[str, Any]) -> Chain | None:
    """None if another handler has seen it start."""
    if chain := chains.get(run_id):
        chain.recorders.append(recorder)
        return None
    chain = chains[run_id] = Chain(chains.get(details.get("parent_run_id")), details.get("metadata"))
    chain.recorders.append(recorder)
    if len(chains) > MOST_CHAINS:
        chains.popitem(last=False)
    return chain
