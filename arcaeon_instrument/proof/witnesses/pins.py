"""Arcaeon's pins: a row count and a chain value, in a chain of their own."""

from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from hashlib import sha256
from typing import Any, Protocol

from arcaeon_instrument.errors import InvalidInputError, WitnessRefusedError
from arcaeon_instrument.ledger import clock
from arcaeon_instrument.ledger.canonical import Row, chain_body
from arcaeon_instrument.ledger.lines import row_in
from arcaeon_instrument.ledger.verdict import Head
from arcaeon_instrument.proof.witnesses.protocol import Ahead, BrokenWitness, Offer, Statement

GENESIS = "witness-genesis"


class PinStore(Protocol):
    def record(self, namespace: str, head: Head, *, received_at: str | None = None) -> Row: ...

    def latest(self, namespace: str) -> Row | None: ...


def _own_digest(pin: Mapping[str, Any]) -> str:
    return sha256(chain_body({key: pin[key] for key in pin if key not in ("prev", "self")})).hexdigest()[:32]


def next_pin(namespace: str, head: Head, received_at: str | None, latest: Row | None, prev: str) -> Row:
    """`latest` is the namespace's newest pin, which the new one must not contradict."""
    if type(head.rows) is not int or not 0 < head.rows < 1 << 63:
        raise InvalidInputError("a pin needs at least one row: an empty ledger's would match any ledger")
    if latest and head.rows < latest["rows"]:
        raise WitnessRefusedError(
            f"{namespace} had {latest['rows']:,} rows, and cannot go back to {head.rows:,}"
        )
    if latest and head.rows == latest["rows"] and head.chain != latest["chain"]:
        raise WitnessRefusedError(f"{namespace} was pinned at row {head.rows:,} with another chain value")
    pin = {
        "namespace": namespace,
        "rows": head.rows,
        "chain": head.chain,
        "as_of": head.as_of,
        "received_at": received_at,
    }
    return {**pin, "prev": prev, "self": _own_digest(pin)}


def is_pin(value: Any) -> bool:
    return isinstance(value, dict) and type(value.get("rows")) is int and isinstance(value.get("chain"), str)


def check_pins(numbered: Iterable[tuple[int, Any]]) -> Row:
    """The verdict on the pins' own chain. `ok` is None if some are from before it began."""
    result: Row = {"ok": True, "pins": 0, "chained": 0, "unchained": 0, "breaks": 0, "first_break": None}
    prev = GENESIS
    for number, pin in numbered:
        fault = None
        if not is_pin(pin):
            fault = "not a pin"
        elif "self" not in pin and "prev" not in pin:
            result["unchained"] += 1
            fault = "unchained pin after the chain began" if result["chained"] else None
        else:
            result["chained"] += 1
            if pin.get("self") != _own_digest(pin):
                fault = "pin content does not match its own digest"
            elif pin.get("prev") != prev:
                fault = "pin does not link to the one before"
            prev = pin.get("self")
        if fault:
            result["breaks"] += 1
            result["first_break"] = result["first_break"] or f"line {number}: {fault}"
    result["pins"] = result["chained"] + result["unchained"]
    result["ok"] = False if result["breaks"] else None if result["unchained"] or not result["pins"] else True
    return result


def require_chained(numbered: Iterable[tuple[int, Any]]) -> None:
    if broken := check_pins(numbered)["first_break"]:
        raise BrokenWitness(f"its own record is broken at {broken}")


def statement_of(pin: Row, by: str, ledger: str) -> Statement:
    try:
        stamp = datetime.fromisoformat(pin.get("received_at") or pin.get("pinned_at") or pin["as_of"])
        seconds = stamp.replace(tzinfo=stamp.tzinfo or UTC).timestamp()
    except (KeyError, TypeError, ValueError):
        seconds = None
    return Statement(by, ledger, pin["rows"], chain=pin["chain"], time=seconds)


def publish_pin(pins: PinStore, offer: Offer) -> None:
    """A pin store cannot check that a head extends the last one, so that is done here."""
    name, size = str(offer.name), offer.checkpoint.size

    def require_extension() -> None:
        latest = pins.latest(name)
        if latest and latest["rows"] > size:
            raise Ahead(latest["rows"])
        if latest and latest["rows"] > 0:
            entry, _ = offer.with_tree(lambda tree: tree.inclusion(latest["rows"] - 1))
            if (row_in(entry) or {}).get("chain") != latest["chain"]:
                raise WitnessRefusedError(
                    f"{name} was rewritten at or before row {latest['rows']:,}, which is pinned"
                )

    require_extension()
    now = clock.now_to_the_second()
    try:
        pins.record(name, Head(offer.with_tree(lambda tree: tree.chain), size, now), received_at=now)
    except ValueError:
        require_extension()  # another process may have just pinned more
        raise
