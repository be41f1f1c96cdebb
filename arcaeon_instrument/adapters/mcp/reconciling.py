"""Comparing two observers' accounts of the same calls."""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from arcaeon_instrument.adapters.spans.values import json_in
from arcaeon_instrument.adapters.spans.wrappers import Found, result_in
from arcaeon_instrument.ledger.canonical import Row
from arcaeon_instrument.ledger.digests import is_fingerprint
from arcaeon_instrument.masking import fingerprint

Call = dict[str, Any]

_SHOWN = ("call", "tool", "status", "started", "arguments")


@dataclass
class Comparison:
    matched: int = 0
    in_part: int = 0  # of those: a side has no status, or no arguments, or masked ones
    only_in: tuple[list[Call], list[Call]] = field(default_factory=lambda: ([], []))
    differing: list[tuple[Call, Call, list[str]]] = field(default_factory=list)


class _Account:
    """As much of a call as is needed to compare and to show it."""

    def __init__(self, call: Call) -> None:
        notes = call.get("notes") or {}
        arguments = notes.get("ran_with", call["arguments"])
        result = result_in(json_in(call.get("result")), Found(), bare_blocks=False)
        self.shown = {key: call.get(key) for key in _SHOWN} | {"arguments": arguments}
        self.tool, self.server = str(call["tool"]), notes.get("server") or call.get("namespace")
        self.status = "error" if call["status"] == "denied" else call["status"]  # as its caller sees it
        self.arguments = _digests(arguments)
        self.result = _digests(str(result) if type(result) in (int, float) else result)  # MCP has it as text
        self.is_whole = bool(self.status and self.arguments) and "[masked:" not in str(arguments)


def calls_in_rows(rows: Iterable[Row]) -> Iterator[Call]:
    """From a plain ledger, in which a call is any row with a `tool`."""
    for row in rows:
        if type(row.get("tool")) is str:
            arguments = next((row[key] for key in ("args", "arguments", "input") if key in row), None)
            said = row.get("ok", row.get("status"))
            status = (
                "ok" if said in (True, "ok", "success") else "error" if said in (False, "error") else None
            )
            known = {"tool": row["tool"], "result": row.get("result"), "started": row.get("ts")}
            yield {**known, "arguments": arguments, "status": status}


def compare(one: Iterable[Call], other: Iterable[Call], tools: Sequence[str] = ()) -> Comparison:
    """Calls are paired by tool and, from the closest likeness down, in their order."""
    sides = [[_Account(call) for call in side if call["status"] != "not_run"] for side in (one, other)]
    _drop_prefixes(*sides)
    _drop_prefixes(*reversed(sides))
    if tools:
        fitting = [each for side in sides for each in side if _fits(str(each.shown["tool"]), tools)]
        named, bare = {each.shown["tool"] for each in fitting}, {each.tool for each in fitting}
        sides = [
            [each for each in side if each.shown["tool"] in named | bare or _fits(each.tool, tools)]
            for side in sides
        ]
    comparison = Comparison()
    likenesses: tuple[Callable[[_Account], object], ...] = (
        lambda call: (call.tool, call.arguments[:1], call.status, call.result[:1]),
        lambda call: (call.tool, call.arguments[:1], call.status),
        lambda call: (call.tool, call.arguments[:1]),
        lambda call: (call.tool, call.arguments[1:]),
        lambda call: call.tool,
    )
    for likeness in likenesses:
        waiting: dict[object, deque[_Account]] = defaultdict(deque)
        for call in sides[1]:
            waiting[likeness(call)].append(call)
        left = []
        for call in sides[0]:
            _pair(comparison, call, alike.popleft()) if (
                alike := waiting.get(likeness(call))
            ) else left.append(call)
        unpaired = {call for alike in waiting.values() for call in alike}
        sides = [left, [call for call in sides[1] if call in unpaired]]
    for side, only in zip(sides, comparison.only_in, strict=True):
        only += (call.shown for call in side if call.shown["status"] != "denied")  # it never left that side
    return comparison


def _pair(comparison: Comparison, one: _Account, other: _Account) -> None:
    known = {
        "arguments": (one.arguments, other.arguments),
        "result": (one.result, other.result),
        "status": ((one.status,) if one.status else (), (other.status,) if other.status else ()),
    }
    if differences := [name for name, (a, b) in known.items() if a and b and set(a).isdisjoint(b)]:
        comparison.differing.append((one.shown, other.shown, differences))
    else:
        comparison.matched += 1
        comparison.in_part += not (one.is_whole and other.is_whole)


def _digests(value: Any) -> tuple[str, ...]:
    """With 49.0 as 49, and as it is, which is how a side that keeps only digests has it."""
    if is_fingerprint(value):
        return (value["digest"],) * 2
    with suppress(ValueError):
        if value is not None:
            return tuple(fingerprint(each)[1]["digest"] for each in (_whole_numbers(value), value))
    return ()


def _whole_numbers(value: Any) -> Any:
    if type(value) is dict:
        return {key: _whole_numbers(member) for key, member in value.items()}
    if type(value) is list:
        return list(map(_whole_numbers, value))
    return int(value) if type(value) is float and value.is_integer() else value


def _fits(tool: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(tool, pattern) for pattern in patterns)


def _drop_prefixes(side: list[_Account], other: list[_Account]) -> None:
    """Clients put a server's name before its tools'. Any other prefix makes another tool."""
    theirs, own = {call.tool for call in other}, {call.tool for call in side}
    servers = "|".join(re.escape(str(server)) for server in {call.server for call in other if call.server})
    by_its_name = re.compile(rf"(?:mcp__)?(?:{servers or '(?!)'})(?:__|[-_./:])(.+)")
    prefix = by_its_name if any(map(by_its_name.fullmatch, own)) else re.compile("mcp__.+?__(.+)")
    for call in side:
        if call.tool not in theirs and (found := prefix.fullmatch(call.tool)) and found[1] in theirs:
            call.tool = found[1]
