"""Comparing two records of the same calls, such as an agent's own and the proxy's.

The two sides share no ids, may name a tool differently, and may keep only digests. So `compare` pairs calls
in several passes, from those that agree in everything to those that agree only in their tool.
"""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from arcaeon_instrument._internal.adapters.otel.values import parse_if_json, unwrap_result
from arcaeon_instrument._internal.ledger.canonical import Row, is_fingerprint
from arcaeon_instrument._internal.masking import fingerprint

Call = dict[str, Any]

_SHOWN = ("call", "tool", "status", "started", "arguments")


@dataclass
class Comparison:
    matched: int = 0
    in_part: int = 0  # These matched calls lack a status or arguments on one side, or have masked ones.
    only_in: tuple[list[Call], list[Call]] = field(default_factory=lambda: ([], []))
    differing: list[tuple[Call, Call, list[str]]] = field(default_factory=list)


class _Account:
    """One side's record of a call, reduced to what is needed to compare it and to show it."""

    def __init__(self, call: Call) -> None:
        notes = call.get("notes") or {}
        arguments = notes.get("ran_with", call["arguments"])
        result = unwrap_result(parse_if_json(call.get("result")))
        self.shown = {key: call.get(key) for key in _SHOWN} | {"arguments": arguments}
        self.tool = str(call["tool"])
        self.server = notes.get("server") or call.get("namespace")
        self.status = "error" if call["status"] == "denied" else call["status"]  # The caller sees an error.
        self.arguments = _digests(arguments)
        # MCP sends a number as text.
        self.result = _digests(str(result) if type(result) in (int, float) else result)
        self.is_whole = bool(self.status and self.arguments) and "[masked:" not in str(arguments)


# Each pass pairs the calls that have the same key. `_digests` explains the two digests of the arguments.
_PASSES: tuple[Callable[[_Account], object], ...] = (
    lambda call: (call.tool, call.arguments[:1], call.status, call.result[:1]),
    lambda call: (call.tool, call.arguments[:1], call.status),
    lambda call: (call.tool, call.arguments[:1]),
    lambda call: (call.tool, call.arguments[1:]),
    lambda call: call.tool,
)


def calls_in_rows(rows: Iterable[Row]) -> Iterator[Call]:
    """Yield the calls of a plain ledger, in which any row with a `tool` is a call."""
    for row in rows:
        if type(row.get("tool")) is str:
            yield {
                "tool": row["tool"],
                "arguments": next((row[key] for key in ("args", "arguments", "input") if key in row), None),
                "result": row.get("result"),
                "started": row.get("ts"),
                "status": _status_in(row),
            }


def _status_in(row: Row) -> str | None:
    status = row.get("ok", row.get("status"))
    if status in (True, "ok", "success"):
        return "ok"
    return "error" if status in (False, "error") else None


def compare(one: Iterable[Call], other: Iterable[Call], tools: Sequence[str] = ()) -> Comparison:
    """Compare two sides. With `tools`, compare only the calls whose tool fits one of those patterns."""
    first = [_Account(call) for call in one if call["status"] != "not_run"]
    second = [_Account(call) for call in other if call["status"] != "not_run"]
    _drop_server_prefixes(first, second)
    _drop_server_prefixes(second, first)
    if tools:
        # A pattern may fit a tool's name on one side only, with or without its server's prefix.
        fitting = [call for call in first + second if _fits(str(call.shown["tool"]), tools)]
        names = {call.shown["tool"] for call in fitting} | {call.tool for call in fitting}
        first = [call for call in first if call.shown["tool"] in names or _fits(call.tool, tools)]
        second = [call for call in second if call.shown["tool"] in names or _fits(call.tool, tools)]
    comparison = Comparison()
    for key in _PASSES:
        first, second = _pair_equal_keys(comparison, first, second, key)
    for unpaired, only in zip((first, second), comparison.only_in, strict=True):
        # A denied call never left its side, so the other side cannot have it.
        only += (call.shown for call in unpaired if call.shown["status"] != "denied")
    return comparison


def _pair_equal_keys(
    comparison: Comparison, first: list[_Account], second: list[_Account], key: Callable[[_Account], object]
) -> tuple[list[_Account], list[_Account]]:
    """Pair the calls that have the same key, in their order. Return what is left of each side."""
    candidates: dict[object, deque[_Account]] = defaultdict(deque)
    for call in second:
        candidates[key(call)].append(call)
    first_left = []
    for call in first:
        if alike := candidates.get(key(call)):
            _pair(comparison, call, alike.popleft())
        else:
            first_left.append(call)
    second_left = {call for alike in candidates.values() for call in alike}
    return first_left, [call for call in second if call in second_left]


def _pair(comparison: Comparison, one: _Account, other: _Account) -> None:
    """Count a pair as matched or as differing. A value that one side lacks is not a difference."""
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
    """Return two digests of `value`, or none if it is unknown.

    The first reads 49.0 as 49. The second is of the value as it is, like that of a side without content.
    """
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


def _drop_server_prefixes(side: list[_Account], other: list[_Account]) -> None:
    """Remove the server's name that a client puts in front of a tool's. Other prefixes are left alone."""
    theirs = {call.tool for call in other}
    own = {call.tool for call in side}
    servers = "|".join(re.escape(str(server)) for server in {call.server for call in other if call.server})
    by_its_name = re.compile(rf"(?:mcp__)?(?:{servers or '(?!)'})(?:__|[-_./:])(.+)")
    prefix = by_its_name if any(map(by_its_name.fullmatch, own)) else re.compile("mcp__.+?__(.+)")
    for call in side:
        if call.tool not in theirs and (found := prefix.fullmatch(call.tool)) and found[1] in theirs:
            call.tool = found[1]
