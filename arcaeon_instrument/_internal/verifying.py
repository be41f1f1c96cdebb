"""`verify_store()`, and the `Verifier` that it and the `verify` command make from a user's options."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from datetime import UTC
from typing import TYPE_CHECKING, Any

from arcaeon_instrument._internal.ledger.chain import VerifyResult
from arcaeon_instrument._internal.proof.trust import TrustFile
from arcaeon_instrument._internal.proof.witnesses import Witness
from arcaeon_instrument._internal.search.filters import When, span_of
from arcaeon_instrument._internal.store.opening import open_store
from arcaeon_instrument._internal.verify.results import combined
from arcaeon_instrument._internal.verify.store import REQUIREMENTS, Verifier
from arcaeon_instrument.errors import InvalidInputError

if TYPE_CHECKING:
    from arcaeon_instrument._internal.proof.witnesses.publishing import Named


@dataclass
class StoreVerdict(VerifyResult):
    """The verdict on a whole store. `ledgers` has a report on each ledger, as `verify --json` prints it."""

    ledgers: list[dict[str, Any]] = field(default_factory=list)


def verify_store(
    store: str | os.PathLike[str] | None = None,
    *,
    trust: str | os.PathLike[str] | None = None,
    witness: "Named | Iterable[Named] | None" = None,
    namespace: str | Iterable[str] | None = None,
    since: When | None = None,
    require: str | Iterable[str] = (),
    strict: bool = False,
    archives: bool = True,
) -> StoreVerdict:
    """Check a store as the `verify` command does. The result is true only if everything was verified.

    It raises `InvalidInputError` if the store has no ledgers, or none in `namespace`.
    """
    namespaces = [namespace] if isinstance(namespace, str) else list(namespace or ())
    verifier = verifier_for(trust, witness, namespaces, since, require, strict=strict, archives=archives)
    reports = verifier.store(open_store(store))
    return StoreVerdict(**asdict(combined(reports)), ledgers=[report.as_json() for report in reports])


def verifier_for(
    trust: str | os.PathLike[str] | None,
    witness: "Named | Iterable[Named] | None",
    namespaces: Sequence[str],
    since: When | None,
    require: str | Iterable[str],
    *,
    strict: bool,
    archives: bool,
) -> Verifier:
    witnesses = _witnesses(witness)
    # A trust file that names the witnesses to ask also gives the keys to trust.
    trusted = next((each.trust for each in witnesses if each.trust), None)
    return Verifier(
        strict=strict,
        archives=archives,
        trust=trusted if trust is None else TrustFile.read(trust),
        witnesses=witnesses,
        namespaces=namespaces,
        since=span_of(since, UTC)[0].timestamp() if since else None,
        require=_required([require] if isinstance(require, str) else require),
    )


def _witnesses(named: "Named | Iterable[Named] | None") -> list[Witness]:
    if named is None or named == ():
        return []
    # The HTTP client is slow to import, and most checks need none.
    from arcaeon_instrument._internal.proof.witnesses.publishing import witnesses_named

    return witnesses_named(named)


def _required(require: Iterable[str]) -> set[str]:
    required = set(" ".join(require).replace(",", " ").split())
    if unknown := required.difference(REQUIREMENTS):
        raise InvalidInputError(f"{min(unknown)!r} cannot be required; use any of {', '.join(REQUIREMENTS)}")
    return required
