"""A witness server: ours, which cosigns and keeps its history, or one with Arcaeon's pins alone."""

import os
from collections.abc import Iterator
from typing import Any

import msgspec

from arcaeon_instrument.errors import WitnessError, WitnessRefusedError
from arcaeon_instrument.ledger.canonical import Row
from arcaeon_instrument.ledger.names import LedgerName
from arcaeon_instrument.ledger.verdict import Head
from arcaeon_instrument.proof.checkpoints import Origin
from arcaeon_instrument.proof.notes import BadNote, Key, Signature
from arcaeon_instrument.proof.witnesses import pins
from arcaeon_instrument.proof.witnesses.c2sp import Cosigner, UnknownOrigin
from arcaeon_instrument.proof.witnesses.connection import TIMEOUT_SECONDS, Answer, Connection
from arcaeon_instrument.proof.witnesses.protocol import Held, Offer, Statement

KEY_VARIABLE = "ARCAEON_WITNESS_KEY"


class _Sighting(msgspec.Struct):
    origin: str
    size: int
    root: bytes
    time: int


class _Page(msgspec.Struct):
    pins: list[dict[str, Any]] = []
    checkpoints: list[_Sighting] = []
    namespaces: list[str] = []
    next: int | str | None = None


class HostedWitness:
    """`key` is a bearer key; it defaults to `ARCAEON_WITNESS_KEY`."""

    def __init__(self, url: str, key: str | None = None, *, timeout: float = TIMEOUT_SECONDS) -> None:
        self._connection = Connection(url, (key or os.environ.get(KEY_VARIABLE, "")).strip(), timeout)
        self.label = self._connection.url
        self._key: Key | None = None
        self._cosigner: Cosigner | None = None

    def cosigning_key(self) -> Key | None:
        """None for a server that takes only pins."""
        if self._key is None:
            answer = self._connection.request("GET", "/api/witness")
            if answer.status >= 500 or answer.status == 429:
                raise answer.unexpected()
            try:
                self._key = Key.parse(str(answer.json().get("vkey"))) if answer.status == 200 else None
            except (BadNote, WitnessError):
                return None
        return self._key

    def keeps_history(self) -> bool:
        return self.cosigning_key() is not None

    def record(self, namespace: str, head: Head, *, received_at: str | None = None) -> Row:
        """The server stamps a pin with its own time, so `received_at` is not sent."""
        head.require_unbroken()
        body = {"namespace": namespace, "rows": head.rows, "chain": head.chain}
        pin = _pin_in(self._connection.request("POST", "/api/pin", json=body))
        if (pin["rows"], pin["chain"]) != (head.rows, head.chain):
            raise WitnessError("it acknowledged another pin than the one that it was sent")
        return {"namespace": namespace, **pin}

    def latest(self, namespace: str) -> Row | None:
        answer = self._connection.request("GET", "/api/latest", params={"ns": namespace})
        return None if answer.status == 404 else _pin_in(answer)

    def history(self, namespace: str) -> list[Row]:
        """Every pin or, from a server that keeps no history, the newest."""
        if not self.keeps_history():
            return list(filter(None, [self.latest(namespace)]))
        return [pin for pin in self._pins(namespace.partition("@")[0]) if pin["namespace"] == namespace]

    def publish(self, offer: Offer) -> list[Signature]:
        if (key := self.cosigning_key()) is None:
            pins.publish_pin(self, offer)
            return []
        self._cosigner = self._cosigner or Cosigner(self._connection, key)
        try:
            return [self._cosigner.cosign(offer)]
        except UnknownOrigin:
            _accepted(self._connection.request("POST", "/api/enrol", json={"vkey": offer.vkey}))
            return [self._cosigner.cosign(offer)]

    def ask(self, namespaces: dict[str, list[str]], held: Held) -> list[Statement]:
        if not self.keeps_history():
            latest = ((name, self.latest(name)) for names in namespaces.values() for name in _and_next(names))
            return [pins.statement_of(pin, self.label, name) for name, pin in latest if pin]
        # A namespace that was removed whole is found by its store's id.
        notes = filter(None, (held(name, None) for names in namespaces.values() for name in names))
        stores = {origin.store for note in notes if (origin := Origin.parse(note.text.partition("\n")[0]))}
        listed = {
            name
            for store in stores
            for page in self._pages("namespaces", store=store)
            for name in page.namespaces
        }
        return [
            statement for namespace in sorted({*namespaces, *listed}) for statement in self._seen(namespace)
        ]

    def _seen(self, namespace: str) -> Iterator[Statement]:
        yield from (pins.statement_of(pin, self.label, pin["namespace"]) for pin in self._pins(namespace))
        for seen in (seen for page in self._pages("checkpoints", ns=namespace) for seen in page.checkpoints):
            if origin := Origin.parse(seen.origin):
                yield Statement(
                    self.label, str(origin.ledger), seen.size, seen.root, None, origin.store, seen.time
                )

    def _pins(self, namespace: str) -> list[Row]:
        """Of all generations, which share one chain."""
        held = [pin for page in self._pages("history", ns=namespace) for pin in page.pins]
        pins.require_chained(enumerate(held, 1))
        return held

    def _pages(self, what: str, **query: Any) -> Iterator[_Page]:
        while True:
            page: _Page = _accepted(self._connection.request("GET", f"/api/{what}", params=query)).json(_Page)
            yield page
            if page.next in (None, query.get("after")):
                return
            query["after"] = page.next


def _and_next(names: list[str]) -> list[str]:
    """A dropped newest generation shows only if it is asked for by name."""
    last = LedgerName.parse(names[-1]) if names else None
    return [*names, str(last.next())] if last else names


def _accepted(answer: Answer) -> Answer:
    if answer.status == 409:
        raise WitnessRefusedError(f"it refused: {answer.text[:300].strip()}")
    if answer.status not in (200, 201):
        raise answer.unexpected()
    return answer


def _pin_in(answer: Answer) -> Row:
    body = _accepted(answer).json()
    pin: Row = body.get("pin", body)
    if not pins.is_pin(pin):
        raise WitnessError("its answer holds no pin")
    return pin
