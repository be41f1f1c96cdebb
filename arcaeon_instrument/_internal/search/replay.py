"""Judging every recorded call again, under a given policy or the one that was in force at the time."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from arcaeon_instrument._internal.policy.rules import UNKNOWN, CallPolicy, Verdict, judge_recorded
from arcaeon_instrument._internal.search.filters import Filter
from arcaeon_instrument._internal.search.finder import Search, searching
from arcaeon_instrument._internal.search.records import RecordedCall
from arcaeon_instrument._internal.store.folder import store_around
from arcaeon_instrument._internal.store.opening import open_store
from arcaeon_instrument.errors import InvalidInputError

MOST_LISTED = 1000
OUTCOMES = ("allowed", "violation", "cannot_tell", "stopped")


@dataclass
class Judged:
    """A call that the policy does not allow, or that cannot be judged."""

    namespace: str
    call: str
    started: str | None
    tool: str
    principal: str
    rule: str | None
    why: str


@dataclass
class Replay:
    """The counts of all calls by outcome, and the first calls of the two outcomes that need a look."""

    counts: Counter[str] = field(default_factory=Counter)
    violations: list[Judged] = field(default_factory=list)
    cannot_tell: list[Judged] = field(default_factory=list)
    is_broken: bool = False

    @property
    def ok(self) -> bool | None:
        if self.counts["violation"] or self.is_broken:
            return False
        return None if self.counts["cannot_tell"] else True

    def as_json(self) -> dict[str, Any]:
        listed = {name: list(map(asdict, getattr(self, name))) for name in ("violations", "cannot_tell")}
        return {"ok": self.ok, "counts": {name: self.counts[name] for name in OUTCOMES}, **listed}


def replay_in(places: Sequence[Path | str | None], namespaces: tuple[str, ...], policy_path: str) -> Replay:
    policy, result = CallPolicy.read(policy_path) if policy_path else None, Replay()
    for place in places:
        store, only = open_store(place), namespaces
        if isinstance(place, Path) and not place.is_dir():
            around = store_around(place.resolve())
            if not around:
                raise InvalidInputError(f"a replay needs the content of {place}, so give its store")
            store, only = around[0], (around[1].namespace,)
        with searching(store, only) as search:
            _replay(search, Filter(only), policy, result)
            result.is_broken |= bool(search.breaks)
    return result


def _replay(search: Search, wanted: Filter, policy: CallPolicy | None, result: Replay) -> None:
    """Adds the wanted calls to `result`. Without `policy`, each is judged by the one that its row names."""
    recorded = {} if policy else _recorded_policies(search)
    for call in search.calls(wanted):
        if call["status"] in ("denied", "not_run") or call["reason"] == "proposed":
            result.counts["stopped"] += 1
            continue
        authority = call["authority"] or {}
        digest = str((call["policy"] or {}).get("digest"))
        verdict = _verdict(call, authority, policy or recorded.get(digest))
        outcome = {"allowed": "allowed", "denied": "violation", "unknown": "cannot_tell"}[verdict.verdict]
        result.counts[outcome] += 1
        listed = result.violations if outcome == "violation" else result.cannot_tell
        if outcome != "allowed" and len(listed) < MOST_LISTED:
            about = (call["namespace"], call["call"], call["started"], call["tool"])
            listed.append(Judged(*about, authority.get("principal", ""), verdict.rule, verdict.why))


def _verdict(call: RecordedCall, authority: dict[str, str], policy: CallPolicy | None) -> Verdict:
    if policy is None:
        why = (
            "the text of its policy is gone or masked"
            if call["policy"]
            else "it was recorded under no policy"
        )
        return Verdict("unknown", None, why)
    principal = authority.get("principal", "")
    if not principal or "[masked:" in f"{principal}{call['tool']}" or call["tool"] == "<unknown>":
        return Verdict("unknown", None, "its principal or its tool is not known")
    arguments = (call["notes"] or {}).get("ran_with", call["arguments"])
    schema = authority.get("tool_schema_hash")
    verdict = judge_recorded(
        policy, principal, call["tool"], schema, UNKNOWN if arguments is None else arguments
    )
    # JSON has no decimals or dates, so an argument that met a `type` rule then may fail it as recorded.
    was_allowed = call["policy"] == {"digest": policy.digest, "rule": verdict.rule, "verdict": "allowed"}
    if was_allowed and verdict.verdict == "denied" and "`type`" in verdict.why and not call["notes"]:
        return Verdict("unknown", verdict.rule, "a value was recorded as text, as a decimal is")
    return verdict


def _recorded_policies(search: Search) -> dict[str, CallPolicy]:
    """Returns the ledger's policies by the digest of each one's text, whatever digest its row claims."""
    policies = {}
    for text in {str(each.envelope.data.get("text")) for each in search.rows_with_op("policy")}:
        try:
            policy = CallPolicy(text, "in the ledger")
        except InvalidInputError:
            continue
        policies[policy.digest] = policy
    return policies
