"""What verification answers: a report for each ledger, and a list of checks for a proof or a pack.

Every answer has three values. True means verified, False means broken, and None means that nothing failed
but something was not checked. What was not checked is called a bound, because it bounds the verdict's scope.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, NamedTuple

import msgspec

from arcaeon_instrument._internal.ledger.canonical import Row
from arcaeon_instrument._internal.ledger.chain import VerifyResult, scope
from arcaeon_instrument._internal.reading import MISSING_LEDGER

# These two reports are about the store as a whole, and not about one ledger.
DAYS = "days/"
OTHER_FILES = "other files"

BOUNDS = {
    "checkpoints_missing": "its checkpoints are missing, so it may have been cut or remade",
    "damage_seen": "a writer found it changed or gone, and went on in the next generation",
    "days_missing": "the store has sealed more days than are here",
    "erasure_in_doubt": "an erasure is recorded in a later generation, which verifies only in part",
    "erasure_unfinished": "an erasure is under way or was interrupted; if so, run the same `erase` again",
    "erasure_unsigned": "an erasure is not signed by the trusted key yet, so anyone may have made it",
    "erasure_unwitnessed": "an erasure is not witnessed yet, so whoever has the key may have made it",
    "journal_unreplayed": "a power cut left its newest rows torn, or only in its journal; `log` mends that",
    "key_changed": "its signing key has changed, and nobody vouches for the new one; give --trust",
    "key_not_in_policy": "the trust file has no key for it",
    "not_in_store": "a witness has pins under this name, but the store has no such ledger",
    "openings_missing": "ledgers/days is incomplete, so some seals could not be compared with the ledgers",
    "published_by_a_later_store": "another store has published this namespace too; its rows are not checked",
    "recovery_unsigned": "a row says that content was lost in a crash, but the trusted key has not signed it",
    "recovery_unwitnessed": "a row says that content was lost in a crash, but that row is not witnessed yet",
    "retired": "it has been retired; --since leaves it out",
    "retirement_unsigned": "the row that retires it is not signed by the trusted key",
    "retirement_unwitnessed": "the row that retires it is not witnessed yet",
    "several_stores": "the ledgers here are of several stores, so one may have replaced the original",
    "subject_key_changed": "it was written with another subject key, so a search by subject misses its calls",
    "successor_missing": "it has ended, but the generation after it is not here",
    "unknown_to_a_witness": "a witness that was asked has no record of it",
    "unrecognised": "the store holds something that belongs to no ledger, and calls could be hidden there",
    "unsigned": "no checkpoint signs it yet, so anyone who can write to the store could have made it",
    "unwitnessed": "the witnesses that were named have not vouched for it",
    "witness_unavailable": "a witness could not be asked",
}

_CONTENT_STATES = ("intact", "altered", "missing", "lost", "erased", "not_given", "encrypted")
_MOST_UNFINISHED_LISTED = 1000


class Check(NamedTuple):
    """One statement about a proof or a pack, and whether it holds."""

    ok: bool | None
    what: str


class UnfinishedCall(msgspec.Struct, gc=False):
    call: str
    tool: str
    line: int


@dataclass
class Findings:
    """What a ledger's rows say, beyond whether their chain holds."""

    opening: Row = field(default_factory=dict)  # This is the `ledger.open` row.
    calls: int = 0
    unfinished: dict[str, UnfinishedCall] = field(default_factory=dict)
    gaps: int = 0
    calls_in_gaps: int = 0
    has_open_gap: bool = False  # In an open gap, the number of unrecorded calls is unknown.
    torn_tails: int = 0
    erasures: int = 0
    retired_broken: list[int] = field(default_factory=list)
    content: Counter[str] = field(default_factory=Counter)  # This counts the envelopes in each state.
    first_missing: int | None = None  # This is the first line whose content is missing.
    trailing_seal_rows: int = 0  # These are `sealed` rows with no other row after them.


@dataclass
class Attestation:
    """Who signed a ledger and who witnessed it, and through which row."""

    signed_through: int = 0
    signed_by: str | None = None
    key_is: Literal["given", "found"] | None = None
    witnessed_through: int = 0
    witnesses: list[str] = field(default_factory=list)
    truncation_ruled_out_through: int = 0
    longest_gap_seconds: float | None = None
    unchecked_cosigners: list[str] = field(default_factory=list)


@dataclass
class LedgerReport:
    """The verdict on one ledger, from its chain and all the other evidence."""

    name: str
    chain: VerifyResult
    findings: Findings = field(default_factory=Findings)
    faults: list[str] = field(default_factory=list)  # These are the breaks that the chain does not show.
    bounds: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    attestation: Attestation = field(default_factory=Attestation)

    @property
    def is_missing(self) -> bool:
        return MISSING_LEDGER in self.faults

    @property
    def unwitnessed_rows(self) -> int:
        """Counts the rows that still need a witness.

        A `sealed` row at the end needs none. It records no call and excuses nothing, and the scheduled job
        that wrote it may have no access to the witness.
        """
        rows = self.chain.rows - self.findings.trailing_seal_rows
        return max(0, rows - self.attestation.witnessed_through)

    def leave_unchecked(self, bound: str, *, strict: bool, fault: str | None = None) -> None:
        """Records that something was not checked. In strict mode, that counts as a break."""
        entries, entry = (self.faults, fault or BOUNDS[bound]) if strict else (self.bounds, bound)
        if entry not in entries:
            entries.append(entry)

    @property
    def verdict(self) -> VerifyResult:
        """The chain's verdict, lowered by the faults and bounds from the other evidence."""
        verdict = VerifyResult(**asdict(self.chain))
        verdict.breaks += len(self.faults)
        verdict.first_break = verdict.first_break or next(iter(self.faults), None)
        if self.bounds:
            verdict.verified_scope = scope(self.bounds)
            verdict.ok = None
        if verdict.breaks:
            verdict.ok = False
        return verdict

    def as_json(self) -> dict[str, Any]:
        found, verdict = self.findings, self.verdict
        listed = list(found.unfinished.values())[:_MOST_UNFINISHED_LISTED]
        # Signatures say nothing about rows that do not match them, so a broken ledger reports none.
        attestation = Attestation() if verdict.ok is False else self.attestation
        return {
            "ledger": self.name,
            **asdict(verdict),
            "faults": self.faults,
            "calls": found.calls,
            "unfinished": len(found.unfinished),
            "unfinished_calls": msgspec.to_builtins(listed),
            "gaps": found.gaps,
            "calls_in_gaps": found.calls_in_gaps,
            "torn_tails": found.torn_tails,
            "erasures": found.erasures,
            "content": {state: found.content[state] for state in _CONTENT_STATES},
            **asdict(attestation),
            "notes": self.notes,
        }


def worst(answers: Iterable[bool | None]) -> bool | None:
    """Returns False if any answer failed, None if any was not checked in full, and otherwise True."""
    found = set(answers)
    if False in found:
        return False
    return None if None in found else True


def combined(reports: list[LedgerReport]) -> VerifyResult:
    """Returns one verdict for all the reports, which is as good as the worst of them."""
    total = VerifyResult(ok=True)
    scopes = set()
    for report in reports:
        verdict = report.verdict
        label = f"{report.name}: " if len(reports) > 1 else ""
        for count in ("rows", "chained", "prechain", "breaks", "declared_breaks"):
            setattr(total, count, getattr(total, count) + getattr(verdict, count))
        total.declared += [label + declared for declared in verdict.declared]
        if verdict.first_break and not total.first_break:
            total.first_break = label + verdict.first_break
        if verdict.verified_scope != "full":
            scopes.add(verdict.verified_scope)
    if len(scopes) == 1:
        (total.verified_scope,) = scopes
    else:
        bounds = (bound for each in sorted(scopes) for bound in each.removeprefix("bounded_").split("+"))
        total.verified_scope = scope(list(dict.fromkeys(bounds)))
    if scopes:
        total.ok = None
    if total.breaks:
        total.ok = False
    return total
