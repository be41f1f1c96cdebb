"""Arcaeon's pins, and the functions that are compatible with its witness API.

A *pin* records a ledger's row count and the chain value of its last row. The pins of one witness form a
hash chain of their own. This module has, in this order:

1. the format of a pin, which our server shares;
2. `PinCheck`, which compares a ledger with its pins;
3. `WitnessStore`, a witness that is a file of pins;
4. `publish_head` and `verify_against_witness`, which work with any object that stores pins.
"""

import inspect
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime
from hashlib import sha256
from itertools import chain as concatenate
from pathlib import Path
from typing import Any, Literal, NamedTuple

from arcaeon_instrument._internal.ledger import clock
from arcaeon_instrument._internal.ledger.canonical import Row, chain_body
from arcaeon_instrument._internal.ledger.chain import ChainWalk, Head, unreadable
from arcaeon_instrument._internal.ledger.lines import Unterminated, is_torn, row_in, split_lines, without_bom
from arcaeon_instrument._internal.proof.notes import Signature
from arcaeon_instrument._internal.proof.witnesses import (
    TWO_STORES_ADVICE,
    Ahead,
    BrokenWitness,
    Offer,
    OpenCheckpoints,
    Statement,
)
from arcaeon_instrument._internal.store import locks
from arcaeon_instrument._internal.store.files import (
    SHARED_FILE,
    AppendFile,
    lines_backward,
    make_folder,
    sync_folder,
)
from arcaeon_instrument._internal.store.ledger_file import Ledger, snapshot_of
from arcaeon_instrument.errors import InvalidInputError, WitnessRefusedError

GENESIS = "witness-genesis"


def is_pin(value: Any) -> bool:
    return isinstance(value, dict) and type(value.get("rows")) is int and isinstance(value.get("chain"), str)


def is_pin_of(pin: Row, head: Head) -> bool:
    return bool(pin["rows"] == head.rows and pin["chain"] == head.chain)


def next_pin(namespace: str, head: Head, received_at: str | None, latest: Row | None, prev: str) -> Row:
    """Return the pin of a head, chained to the pin whose digest is `prev`.

    `latest` is the namespace's newest pin. Raises `WitnessRefusedError` if the head contradicts it.
    """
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
    return {**pin, "prev": prev, "self": _digest_of(pin)}


def _digest_of(pin: Mapping[str, Any]) -> str:
    content = {key: value for key, value in pin.items() if key not in ("prev", "self")}
    return sha256(chain_body(content)).hexdigest()[:32]


def check_pins(numbered: Iterable[tuple[int, Any]]) -> Row:
    """Check the pins' own chain, and return Arcaeon's verdict on it. Each pin comes with its line number.

    `ok` is None if there are no pins, or if some are from before the chain began.
    """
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
            if pin.get("self") != _digest_of(pin):
                fault = "pin content does not match its own digest"
            elif pin.get("prev") != prev:
                fault = "pin does not link to the one before"
            prev = pin.get("self")
        if fault:
            result["breaks"] += 1
            result["first_break"] = result["first_break"] or f"line {number}: {fault}"
    result["pins"] = result["chained"] + result["unchained"]
    if result["breaks"]:
        result["ok"] = False
    elif result["unchained"] or not result["pins"]:
        result["ok"] = None
    return result


def require_chained(numbered: Iterable[tuple[int, Any]]) -> None:
    """Raise `BrokenWitness` if the pins' own chain is broken."""
    if broken := check_pins(numbered)["first_break"]:
        raise BrokenWitness(f"its own record is broken at {broken}")


def statement_of(pin: Row, by: str, ledger: str) -> Statement:
    """Return what a pin says. Its time is the witness's if the pin has that, or else the publisher's."""
    try:
        stamp = datetime.fromisoformat(pin.get("received_at") or pin.get("pinned_at") or pin["as_of"])
        seconds = stamp.replace(tzinfo=stamp.tzinfo or UTC).timestamp()
    except (KeyError, TypeError, ValueError):
        seconds = None
    return Statement(by, ledger, pin["rows"], chain=pin["chain"], time=seconds)


def publish_pin(
    offer: Offer, latest_pin: Callable[[str], Row | None], add_pin: Callable[[str, Head], object]
) -> None:
    """Pin an offered checkpoint, unless exactly those rows are pinned already.

    A witness that holds pins cannot check that a head extends the last one, so that is checked here.
    """
    name = str(offer.name)
    size = offer.checkpoint.size

    def checked_pinned_rows() -> int:
        latest = latest_pin(name)
        if not latest or latest["rows"] <= 0:
            return 0
        rows: int = latest["rows"]
        if rows > size:
            raise Ahead(rows)
        entry, _ = offer.with_tree(lambda tree: tree.inclusion(rows - 1))
        if (row_in(entry) or {}).get("chain") != latest["chain"]:
            raise WitnessRefusedError(
                f"{name} was rewritten at or before row {rows:,}, which is pinned. {TWO_STORES_ADVICE}"
            )
        return rows

    if checked_pinned_rows() == size:
        return
    chain = offer.with_tree(lambda tree: tree.chain)
    try:
        add_pin(name, Head(chain, size, clock.now_to_the_second()))
    except ValueError:
        checked_pinned_rows()  # This raises `Ahead` if another process has just pinned more.
        raise


class UnmetPin(NamedTuple):
    """A pin that the ledger does not match, with a sentence that says how."""

    verdict: Literal["truncated", "rewritten"]
    pin: Statement
    detail: str


class PinCheck:
    """Compares a ledger with every pin of it, while someone else walks the ledger's chain.

    Call `meet` whenever the walk's row count reaches `due`, and `unmet` at the end.
    """

    def __init__(self, pins: Iterable[Statement]) -> None:
        self._waiting = sorted((pin for pin in pins if pin.size > 0), key=lambda pin: pin.size, reverse=True)
        self._rewritten: Statement | None = None
        self.due = self._waiting[-1].size if self._waiting else 0

    def meet(self, walk: ChainWalk) -> None:
        while self._waiting and self._waiting[-1].size == self.due:
            pin = self._waiting.pop()
            # After a break, even a declared one, a row's chain value no longer covers the rows before it.
            if pin.chain != walk.chain or walk.last_break:
                self._rewritten = self._rewritten or pin
        self.due = self._waiting[-1].size if self._waiting else 0

    def unmet(self, rows: int) -> UnmetPin | None:
        """Return a pin that the ledger of this many rows has failed, or None if it met them all."""
        if self._waiting:
            pin = self._waiting[0]
            detail = f"truncated: it has {rows:,} rows, but {pin.by} saw {pin.size:,}"
            return UnmetPin("truncated", pin, detail)
        if self._rewritten:
            pin = self._rewritten
            detail = f"rewritten: rows 1 to {pin.size:,} are not those that {pin.by} saw"
            return UnmetPin("rewritten", pin, detail)
        return None


class WitnessStore:
    """A file of pins, as Arcaeon has it. It is only as independent as the place where it is kept."""

    trust = None

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()
        self.label = os.fspath(path)

    def record(self, namespace: str, head: Head, *, received_at: str | None = None) -> Row:
        """Append a pin durably, and return it. A head that contradicts the last pin is refused."""
        return self._append(namespace, head, received_at, may_repeat=True)

    def latest(self, namespace: str) -> Row | None:
        """Return the newest pin, or None if there is none."""
        if not self.path.exists():
            return None
        with snapshot_of(self.path) as snapshot:
            return _first_pin_of(namespace, snapshot.lines_backward())

    def history(self, namespace: str) -> list[Row]:
        """Return every pin, oldest first."""
        if not self.path.exists():
            return []
        rows = (row for _, row in self._numbered_rows())
        return [row for row in rows if row and is_pin(row) and row.get("namespace") == namespace]

    def verify(self) -> Row:
        """Check the pins' own chain, and return the verdict."""
        try:
            return check_pins(self._numbered_rows())
        except OSError as error:
            return {**check_pins([]), "ok": False, "breaks": 1, "first_break": f"unreadable: {error}"}

    def publish(self, offer: Offer) -> list[Signature]:
        publish_pin(offer, self.latest, lambda name, head: self._append(name, head, head.as_of))
        return []

    def statements(self, ledgers: Mapping[str, OpenCheckpoints]) -> list[Statement]:
        numbered = list(self._numbered_rows())
        require_chained(numbered)
        return [statement_of(pin, self.label, str(pin.get("namespace"))) for _, pin in numbered if pin]

    def _append(
        self, namespace: str, head: Head, received_at: str | None, *, may_repeat: bool = False
    ) -> Row:
        """Append a pin under the file's lock. Without `may_repeat`, a head is pinned only once."""
        head.require_unbroken()
        make_folder(self.path.parent)
        with (
            locks.locked(locks.lock_path(self.path)),
            closing(AppendFile(self.path, create_mode=SHARED_FILE)) as file,
        ):
            if not file.size:
                sync_folder(self.path.parent)
            # A torn pin was never acknowledged, so the new one replaces it.
            unterminated = next(lines_backward(file.fd, file.size))
            end = file.size - len(unterminated) if is_torn(unterminated) else file.size
            prev = self._last_digest(lines_backward(file.fd, end))
            latest = _first_pin_of(namespace, lines_backward(file.fd, end))
            if latest and is_pin_of(latest, head) and not may_repeat:
                return latest
            pin = next_pin(namespace, head, received_at, latest, prev)
            file.resize(end)
            line_end = b"\n" if unterminated and not is_torn(unterminated) else b""
            file.append(line_end + json.dumps(pin).encode() + b"\n")
            file.sync()
            return pin

    def _last_digest(self, lines_from_the_end: Iterable[bytes]) -> str:
        """Return the digest to which the next pin links. Raises if the file is not a file of pins."""
        for line in lines_from_the_end:
            if without_bom(line).strip():
                pin = row_in(line)
                if not (pin and is_pin(pin)):
                    raise InvalidInputError(f"{self.label} does not end in a pin, so nothing was added to it")
                return str(pin.get("self", GENESIS))
        return GENESIS

    def _numbered_rows(self) -> Iterator[tuple[int, Row | None]]:
        """Yield each line's number and row, leaving out blank lines and a torn last line."""
        with snapshot_of(self.path) as snapshot:
            for number, line in enumerate(concatenate.from_iterable(split_lines(snapshot.chunks())), 1):
                if without_bom(line).strip() and not (isinstance(line, Unterminated) and is_torn(line)):
                    yield number, row_in(line)


def _first_pin_of(namespace: str, lines: Iterable[bytes]) -> Row | None:
    # Only lines that contain the name are parsed. If JSON can spell the name in several ways, all are.
    has_one_spelling = namespace.isascii() and json.dumps(namespace)[1:-1] == namespace
    hint = namespace.encode() if has_one_spelling else b""
    for line in lines:
        if hint in line:
            pin = row_in(line)
            if pin and is_pin(pin) and pin.get("namespace") == namespace:
                return pin
    return None


Verdict = Literal["consistent", "truncated", "rewritten", "no_record", "witness_broken", "local_broken"]
Integrity = Literal["verified", "unestablished", "broken"]

_INTEGRITY: dict[bool | None, Integrity] = {True: "verified", None: "unestablished", False: "broken"}


@dataclass
class WitnessVerdict:
    """The result of `verify_against_witness`. It is true only if the verdict is "consistent".

    `witness_self_integrity` says whether the pins' own chain was checked.
    """

    verdict: Verdict
    detail: str
    witness_rows: int | None = None
    witness_chain: str | None = None
    local_rows: int | None = None
    witness_self_integrity: Integrity = "unestablished"

    def __bool__(self) -> bool:
        return self.verdict == "consistent"


def publish_head(
    store: Any, namespace: str, ledger: Ledger, *, received_at: str | None = None, extra: Row | None = None
) -> Row:
    """Pin the ledger's head, and return the pin.

    It is refused if the ledger is empty or broken, or if it contradicts an earlier pin.
    """
    pins = _pins_in(store, namespace)
    walk, unmet = _walk_with_pins(ledger, pins) if ledger.path.exists() else (ChainWalk(tuple), None)
    head = walk.head()
    head.require_unbroken()
    if unmet:
        raise WitnessRefusedError(f"{namespace} was not pinned, since it has been {unmet.detail}")
    if walk.last_break:
        raise WitnessRefusedError(
            f"{namespace} was not pinned: no pin past its declared break could be checked"
        )
    if not head.rows:
        raise WitnessRefusedError(f"{namespace} was not pinned: an empty ledger's pin would match any ledger")
    options: Row = {"received_at": received_at}
    if extra and "extra" in inspect.signature(store.record).parameters:
        options["extra"] = extra
    pin: Row = store.record(namespace, head, **options)
    return pin


def verify_against_witness(store: Any, namespace: str, ledger: Ledger) -> WitnessVerdict:
    """Compare the ledger with every pin that the witness holds for it."""
    try:
        # The pins are read first, so that a live writer can only be ahead of them.
        pins = _pins_in(store, namespace)
        own_check = _own_check(store, pins)
    except BrokenWitness as error:
        pins = []
        own_check = {"ok": False, "first_break": str(error)}
    try:
        walk, unmet = _walk_with_pins(ledger, pins)
        local = walk.result()
    except OSError as error:
        local, unmet = unreadable(error), None

    result = WitnessVerdict("no_record", f"the witness holds no pin for {namespace!r}")
    result.witness_self_integrity = _INTEGRITY[own_check["ok"]]
    is_absent = not pins and str(own_check.get("first_break")).startswith("unreadable: [Errno 2]")
    if local.ok is False:
        result.verdict = "local_broken"
        result.detail = f"the ledger fails its own chain ({local.first_break})"
    elif own_check["ok"] is False and not is_absent:
        result.verdict = "witness_broken"
        result.detail = f"the witness fails its own check ({own_check['first_break']})"
    elif pins:
        if unmet:
            result.verdict, pin, result.detail = unmet
        else:
            pin = max(pins, key=lambda pin: pin.size)
            result.verdict = "consistent"
            result.detail = (
                f"the ledger meets every pin through row {pin.size:,}, "
                f"of {local.rows:,} ({local.verified_scope})"
            )
        result.witness_rows = pin.size
        result.witness_chain = pin.chain
        result.local_rows = local.rows
    return result


def _pins_in(store: Any, namespace: str) -> list[Statement]:
    """Return a namespace's pins from any object that has Arcaeon's `history` or `latest`."""
    if hasattr(store, "history"):
        held = store.history(namespace)
    else:
        held = [store.latest(namespace)] if hasattr(store, "latest") else []
    return [statement_of(pin, "the witness", namespace) for pin in held if pin and pin["rows"] > 0]


def _own_check(store: Any, pins: list[Statement]) -> Row:
    """Return the verdict on the pins' own chain. Its `ok` is None if that chain could not be checked."""
    if hasattr(store, "verify"):
        verdict: Row = store.verify()
        return verdict
    # `HostedWitness.history` has already checked the chain, if the server keeps one.
    was_checked = pins and hasattr(store, "keeps_history") and store.keeps_history()
    return {"ok": True if was_checked else None}


def _walk_with_pins(ledger: Ledger, pins: list[Statement]) -> tuple[ChainWalk, UnmetPin | None]:
    check = PinCheck(pins)
    rows = 0
    with snapshot_of(ledger.path) as snapshot:
        walk = ChainWalk(snapshot.chunks)
        for rows, _ in enumerate(walk, 1):
            if rows == check.due:
                check.meet(walk)
    return walk, check.unmet(rows)
