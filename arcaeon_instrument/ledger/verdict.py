"""What verifying a chain answers."""

from dataclasses import dataclass, field

from arcaeon_instrument.errors import UnverifiedLedgerError


@dataclass
class VerifyResult:
    """`ok` is True if every row was checked, False on a break, and None within `verified_scope` only."""

    ok: bool | None
    rows: int = 0
    chained: int = 0
    prechain: int = 0
    first_break: str | None = None
    breaks: int = 0
    verified_scope: str = "full"
    declared_breaks: int = 0
    declared: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return self.ok is True


def unreadable(error: OSError) -> VerifyResult:
    return VerifyResult(ok=False, first_break=f"unreadable: {error}", breaks=1)


def scope(bounds: list[str]) -> str:
    """The `verified_scope` of a verdict that leaves these things unchecked."""
    return "bounded_" + "+".join(bounds) if bounds else "full"


@dataclass(frozen=True)
class Head:
    """A ledger's newest chain value and its row count, from one reading."""

    chain: str
    rows: int
    as_of: str
    ok: bool | None = True
    first_break: str | None = None

    def as_pin(self) -> str:
        """One line to publish where you cannot change it later."""
        self.require_unbroken()
        return f"arcaeon-ledger head chain={self.chain} rows={self.rows} as_of={self.as_of}"

    def require_unbroken(self) -> None:
        if self.ok is False:
            raise UnverifiedLedgerError(
                f"a broken ledger cannot be pinned ({self.first_break}); restore it, or declare the break"
            )
