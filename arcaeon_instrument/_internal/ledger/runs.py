"""A run's record, as RunVouch defines it.

`RunSoFar` gathers what a run's rows say, and `Ending` adds how the run ended. Together they give the record
that a `run.end` row holds. The record's hash, called its leaf, is what a day seal covers.
"""

from datetime import datetime
from hashlib import sha256
from typing import Any

import msgspec

from arcaeon_instrument._internal.ledger.canonical import Row, c14n
from arcaeon_instrument._internal.ledger.entries import place_of_envelope


def leaf_of(record: Row) -> str:
    return sha256(c14n(record)).hexdigest()


def holds_its_leaf(row: Row) -> bool:
    """Return whether a `run.end` row's record, id and leaf agree."""
    try:
        record = row["record"]
        return bool(record["run_id"] == row["run"] and row["leaf"] == leaf_of(record))
    except (KeyError, TypeError, ValueError):
        return False


def seconds(timestamp: Any) -> float:
    """Return a row's timestamp as seconds since 1970."""
    return datetime.fromisoformat(timestamp).timestamp()


class Event(msgspec.Struct, array_like=True):
    """One tool call, as a run's record hashes it."""

    tool: str
    input_hash: str | None
    ok: bool
    ts: float


class Usage(msgspec.Struct):
    """The tokens and cost of a run's model calls.

    A total is unknown (None) if any part is, or if there is no part.
    """

    tokens: int | None = 0
    cost: float | None = 0.0
    reports: int = 0

    def add(self, tokens: int | None, cost: float | None) -> None:
        self.tokens = None if tokens is None or self.tokens is None else self.tokens + tokens
        self.cost = None if cost is None or self.cost is None else self.cost + cost
        self.reports += 1

    def totals(self) -> tuple[int | None, float | None]:
        return (self.tokens, self.cost and round(self.cost, 10)) if self.reports else (None, None)


class Ending(msgspec.Struct):
    """What is known about a run only when it ends."""

    status: str
    ended: float
    output_bytes: int | None = None
    evidence: dict[str, Row] = {}
    exit: int | None = None
    # If the caller gave a cost for the whole run, it replaces the sum of the parts.
    cost: float | None = None


class RunSoFar(msgspec.Struct):
    """What the rows of a run have said so far."""

    run: str
    agent: str
    source: str
    started: float
    last_seen: float
    owner: str | None = None
    namespace: str = ""
    events: dict[str, Event] = {}
    usage: Usage = msgspec.field(default_factory=Usage)

    @staticmethod
    def opened_by(row: Row, namespace: str) -> "RunSoFar":
        """Return the run that a `run.start` row begins."""
        started = seconds(row["at"])
        return RunSoFar(
            str(row["run"]),
            str(row["agent"]),
            str(row["source"]),
            started,
            started,
            row.get("owner"),
            namespace,
        )

    def take(self, row: Row) -> None:
        """Take in one of the run's rows. Rows from different ledgers may come in any order."""
        op = row["op"]
        if op == "tool.start":
            place = place_of_envelope(row)
            event = Event(str(row["tool"]), place.digest[-64:] if place else None, False, seconds(row["at"]))
            self.events.setdefault(row["call"], event)
        elif op == "tool.end" and row["call"] in self.events:
            self.events[row["call"]].ok = row["status"] == "ok"
        elif op == "run.usage":
            self.usage.add(row["tokens"], row["cost"])
        self.last_seen = max(self.last_seen, seconds(row["ts"]))

    def end_fields(self, store: str, ending: Ending) -> Row:
        """Return the fields `record` and `leaf` of the run's `run.end` row."""
        tokens, known_cost = self.usage.totals()
        events = [event for _, event in sorted(self.events.items(), key=lambda item: (item[1].ts, item[0]))]
        record = {
            "run_id": self.run,
            "agent": self.agent,
            "account_id": store,
            "started": self.started,
            "ended": max(self.started, ending.ended),
            "status": ending.status,
            "cost": known_cost if ending.cost is None else ending.cost,
            "tokens": tokens,
            "tool_calls": len(events),
            "output_bytes": ending.output_bytes,
            "evidence": ending.evidence,
            "evidence_ok": int(all(check["ok"] for check in ending.evidence.values())),
            "source": self.source,
            "tool_events_hash": sha256(c14n(list(map(msgspec.structs.astuple, events)))).hexdigest(),
        }
        if ending.exit is not None:
            record["exit"] = ending.exit
        return {"record": record, "leaf": leaf_of(record)}
