"""The client for a witness server that is named by its URL.

There are two kinds of server, and `GET /api/witness` tells them apart. Ours cosigns checkpoints, as any
C2SP witness does, and also keeps the history of all that it has seen. The other kind has only Arcaeon's pin
API, which gives just the newest pin of each ledger.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec

from arcaeon_instrument._internal.ledger.canonical import Row
from arcaeon_instrument._internal.ledger.chain import Head
from arcaeon_instrument._internal.ledger.names import LedgerName, newest_of_each
from arcaeon_instrument._internal.proof.http import TIMEOUT_SECONDS, Answer, Connection
from arcaeon_instrument._internal.proof.notes import BadNote, Key, Origin, Signature
from arcaeon_instrument._internal.proof.witnesses import (
    Offer,
    OpenCheckpoints,
    Statement,
    pins,
    stored_origin,
)
from arcaeon_instrument._internal.proof.witnesses.c2sp import Cosigner, UnknownOrigin
from arcaeon_instrument._internal.store.rules import key_setting
from arcaeon_instrument.errors import WitnessError, WitnessRefusedError

KEY_VARIABLE = "ARCAEON_WITNESS_KEY"


class _SeenCheckpoint(msgspec.Struct):
    origin: str
    size: int
    root: bytes
    time: int


class _Page(msgspec.Struct):
    """One page of any of the server's lists."""

    pins: list[dict[str, Any]] = []
    checkpoints: list[_SeenCheckpoint] = []
    namespaces: list[str] = []
    next: int | str | None = None


class HostedWitness:
    """A witness server. `key` is a bearer key, which defaults to `ARCAEON_WITNESS_KEY`."""

    trust = None

    def __init__(self, url: str, key: str | None = None, *, timeout: float = TIMEOUT_SECONDS) -> None:
        bearer_key = (key or key_setting(KEY_VARIABLE)).strip()
        self._connection = Connection(url, bearer_key, timeout)
        self.label = self._connection.url
        self._key: Key | None = None
        self._cosigner: Cosigner | None = None

    @property
    def clock_offset(self) -> float | None:
        """How many seconds this machine's clock was ahead of the server's, at its last answer."""
        return self._connection.clock_offset

    def cosigning_key(self) -> Key | None:
        """Return the server's public key, or None if it takes only pins."""
        if self._key is None:
            answer = self._connection.request("GET", "/api/witness")
            if answer.status >= 500:
                raise answer.unexpected()
            try:
                self._key = Key.parse(str(answer.json().get("vkey"))) if answer.status == 200 else None
            except (BadNote, WitnessError):
                return None
        return self._key

    def keeps_history(self) -> bool:
        return self.cosigning_key() is not None

    def record(self, namespace: str, head: Head, *, received_at: str | None = None) -> Row:
        """Pin a head, and return the pin. `received_at` is not sent, because the server uses its own time."""
        head.require_unbroken()
        body = {"namespace": namespace, "rows": head.rows, "chain": head.chain}
        pin = _pin_in(self._connection.request("POST", "/api/pin", json=body))
        if (pin["rows"], pin["chain"]) != (head.rows, head.chain):
            raise WitnessError("it acknowledged another pin than the one that it was sent")
        return {"namespace": namespace, **pin}

    def latest(self, namespace: str) -> Row | None:
        """Return the newest pin, or None if there is none."""
        answer = self._connection.request("GET", "/api/latest", params={"ns": namespace})
        return None if answer.status == 404 else _pin_in(answer)

    def history(self, namespace: str) -> list[Row]:
        """Return every pin, oldest first. A server that keeps no history gives only the newest."""
        if not self.keeps_history():
            latest = self.latest(namespace)
            return [latest] if latest else []
        return [pin for pin in self._pins(namespace.partition("@")[0]) if pin["namespace"] == namespace]

    def publish(self, offer: Offer) -> list[Signature]:
        key = self.cosigning_key()
        if key is None:
            pins.publish_pin(offer, self.latest, self.record)
            return []
        self._cosigner = self._cosigner or Cosigner(self.label, self._connection, key)
        try:
            return [self._cosigner.cosign(offer)]
        except UnknownOrigin:
            enrolment = {"vkey": offer.vkey, "take_over": offer.takes_over}
            _require_accepted(self._connection.request("POST", "/api/enrol", json=enrolment))
            return [self._cosigner.cosign(offer)]

    def statements(self, ledgers: Mapping[str, OpenCheckpoints]) -> list[Statement]:
        if not self.keeps_history():
            return list(self._newest_pins(ledgers))
        namespaces = {name.partition("@")[0] for name in ledgers}
        # The store's id also finds the namespaces that have been removed from the store.
        origins = (Origin.parse(stored_origin(checkpoints) or "") for checkpoints in ledgers.values())
        for store in {origin.store for origin in origins if origin}:
            for page in self._pages("namespaces", store=store):
                namespaces.update(page.namespaces)
        return [statement for namespace in sorted(namespaces) for statement in self._history_of(namespace)]

    def _newest_pins(self, ledgers: Iterable[str]) -> Iterator[Statement]:
        # Such a server cannot list its ledgers, so a removed generation shows only when asked for by name.
        newest = newest_of_each(filter(None, map(LedgerName.parse, ledgers)))
        for name in (*ledgers, *(str(each.next()) for each in newest)):
            if pin := self.latest(name):
                yield pins.statement_of(pin, self.label, name)

    def _history_of(self, namespace: str) -> Iterator[Statement]:
        """Yield a namespace's pins and then its checkpoints, each in the order that the server saw them."""
        for pin in self._pins(namespace):
            yield pins.statement_of(pin, self.label, pin["namespace"])
        for page in self._pages("checkpoints", ns=namespace):
            for seen in page.checkpoints:
                if origin := Origin.parse(seen.origin):
                    ledger = str(origin.ledger)
                    yield Statement(
                        self.label, ledger, seen.size, seen.root, store=origin.store, time=seen.time
                    )

    def _pins(self, namespace: str) -> list[Row]:
        """Return the pins of all of a namespace's generations, after checking the chain that they share."""
        held = [pin for page in self._pages("history", ns=namespace) for pin in page.pins]
        pins.require_chained(enumerate(held, 1))
        return held

    def _pages(self, what: str, **query: Any) -> Iterator[_Page]:
        while True:
            answer = self._connection.request("GET", f"/api/{what}", params=query)
            _require_accepted(answer)
            page: _Page = answer.json(_Page)
            yield page
            if page.next in (None, query.get("after")):
                return
            query["after"] = page.next


def _require_accepted(answer: Answer) -> None:
    if answer.status == 409:
        raise WitnessRefusedError(f"it refused: {answer.text[:600].strip()}")
    if answer.status not in (200, 201):
        raise answer.unexpected()


def _pin_in(answer: Answer) -> Row:
    _require_accepted(answer)
    body = answer.json()
    pin: Row = body.get("pin", body)
    if not pins.is_pin(pin):
        raise WitnessError("its answer holds no pin")
    return pin
