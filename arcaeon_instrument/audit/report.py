"""The verdict on a ledger from all of its evidence, and on several ledgers together."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

from arcaeon_instrument.audit.custody import Custody
from arcaeon_instrument.audit.findings import Findings
from arcaeon_instrument.ledger.verdict import VerifyResult, scope

_MOST_LISTED = 1000

MISSING = "the ledger's file is missing"
BOUNDS = {
    "checkpoints_missing": "its checkpoints are missing, so it may have been cut or remade",
    "damage_seen": "a writer found it changed or gone, and went on in the next generation",
    "days_missing": "the store has sealed more days than are here",
    "openings_missing": "ledgers/days is incomplete, so some seals could not be held against the ledgers",
    "erasure_unfinished": "an erasure is under way or was interrupted; if so, run the same `erase` again",
    "erasure_unsigned": "an erasure is not signed by the trusted key yet, so anyone may have made it",
    "journal_unreplayed": "a power cut left its newest rows torn, or only in its journal; `log` mends that",
    "key_changed": "its signing key has changed, and nobody vouches for the new one; give --trust",
    "key_not_in_policy": "the trust policy has no key for it",
    "not_in_store": "a witness has pins under this name, but the store has no such ledger",
    "retired": "it has been retired; --since leaves it out",
    "successor_missing": "it has ended, but the generation after it is not here",
    "unknown_to_a_witness": "a witness that was asked has no record of it",
    "unsigned": "a trust policy was given, but no checkpoint signs it",
    "unwitnessed": "the witnesses that were named have not vouched for it",
    "witness_unavailable": "a witness could not be asked",
}


@dataclass
class LedgerReport:
    name: str
    chain: VerifyResult
    findings: Findings = field(default_factory=Findings)
    faults: list[str] = field(default_factory=list)  # breaks that the chain does not show
    bounds: list[str] = field(default_factory=list)  # all that was left unchecked
    notes: list[str] = field(default_factory=list)
    custody: Custody = field(default_factory=Custody)

    @property
    def is_missing(self) -> bool:
        return MISSING in self.faults

    def leave_unchecked(self, bound: str, *, strict: bool, fault: str | None = None) -> None:
        if strict:
            self.faults.append(fault or BOUNDS[bound])
        elif bound not in self.bounds:
            self.bounds.append(bound)

    @property
    def verdict(self) -> VerifyResult:
        """The chain's verdict, lowered by the other evidence."""
        verdict = VerifyResult(**asdict(self.chain))
        verdict.breaks += len(self.faults)
        verdict.first_break = verdict.first_break or next(iter(self.faults), None)
        if self.bounds:
            verdict.verified_scope = scope(self.bounds)
        if verdict.breaks or self.bounds:
            verdict.ok = False if verdict.breaks else None
        return verdict

    def as_json(self) -> dict[str, Any]:
        found = self.findings
        return {
            "ledger": self.name,
            **asdict(self.verdict),
            "faults": self.faults,
            "calls": found.calls,
            "unfinished": len(found.unfinished),
            "unfinished_calls": [asdict(call) for call in list(found.unfinished.values())[:_MOST_LISTED]],
            "gaps": found.gaps,
            "calls_in_gaps": found.calls_in_gaps,
            "torn_tails": found.torn_tails,
            "erasures": found.erasures,
            "content": {state: found.content[state] for state in _CONTENT_STATES},
            **asdict(self.custody if self.verdict.ok is not False else Custody()),
            "notes": self.notes,
        }


_CONTENT_STATES = ("intact", "altered", "missing", "lost", "erased", "not_given")


def worst(verdicts: Iterable[bool | None]) -> bool | None:
    """False if any failed, else None if any was not checked in full."""
    found = set(verdicts)
    return False if False in found else None if None in found else True


def combined(reports: list[LedgerReport]) -> VerifyResult:
    """As good as the worst of them. With several, a break or a declaration names its ledger."""
    verdicts = [(f"{report.name}: " if len(reports) > 1 else "", report.verdict) for report in reports]
    total = VerifyResult(ok=True)
    for label, verdict in verdicts:
        for count in ("rows", "chained", "prechain", "breaks", "declared_breaks"):
            setattr(total, count, getattr(total, count) + getattr(verdict, count))
        total.declared += [label + declared for declared in verdict.declared]
        if verdict.first_break and not total.first_break:
            total.first_break = label + verdict.first_break
    scopes = {verdict.verified_scope for _, verdict in verdicts} - {"full"}
    bounds = (bound for each in sorted(scopes) for bound in each.removeprefix("bounded_").split("+"))
    total.verified_scope = next(iter(scopes)) if len(scopes) == 1 else scope(list(dict.fromkeys(bounds)))
    total.ok = False if total.breaks else None if scopes else True
    return total
