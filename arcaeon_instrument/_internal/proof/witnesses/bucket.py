"""A bucket with Object Lock, as a witness.

Each witnessing is one locked object, `witness/NAMESPACE/STORE/GENERATION/SIZE-ROOT`. Its body is the signed
checkpoint, but its name alone says what was seen. So one listing gives a thousand witnessings, and writing
over an object changes nothing.

The bucket checks nothing, and whoever may write to it can add any name. That can make an honest ledger look
broken. It cannot make a changed ledger look sound, because a ledger has to agree with every name, and the
locked ones cannot be removed.
"""

import re
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime

from arcaeon_instrument._internal.proof import merkle
from arcaeon_instrument._internal.proof.ledger_tree import LedgerTree
from arcaeon_instrument._internal.proof.notes import Checkpoint, Origin, Signature
from arcaeon_instrument._internal.proof.witnesses import (
    TWO_STORES_ADVICE,
    Ahead,
    Offer,
    OpenCheckpoints,
    Statement,
    stored_origin,
)
from arcaeon_instrument._internal.store.bucket import (
    COUNTDOWN,
    Bucket,
    Disturbances,
    StoredObject,
    countdown,
    counted_down,
)
from arcaeon_instrument.errors import DamagedLedgerError, WitnessRefusedError

_FOLDER = "witness/"
_NAME = re.compile(rf"{_FOLDER}([^/]+)/([^/]+)/([^/]+)/({COUNTDOWN})-([0-9a-f]{{64}})")


class BucketWitness:
    """The methods of this class are described at `Witness`."""

    trust = None

    def __init__(self, bucket: Bucket) -> None:
        self.bucket = bucket
        self.label = bucket.url

    def publish(self, offer: Offer) -> list[Signature]:
        self.bucket.new_lock()
        if name := self.name_for(offer):
            self.bucket.add(name, str(offer.note).encode())
        return []

    def name_for(self, offer: Offer) -> str | None:
        """Return the name under which to store an offer, or None if it is there. Raise if it is refused."""
        named, size, root = offer.checkpoint
        origin = Origin.parse(named)
        if origin is None or origin.ledger != offer.name:
            raise DamagedLedgerError(f"the checkpoints of {offer.name} are those of another ledger")
        of_namespace = f"{_FOLDER}{origin.ledger.namespace}/"
        folder = f"{of_namespace}{origin.store}/{origin.ledger.generation}/"
        if newest := self._newest_in(folder):
            _require_extension(offer, newest)
            if newest.size == size:
                return None
        elif not offer.takes_over:
            stores = self.bucket.folders(of_namespace)
            if stores and origin.store not in stores:
                raise WitnessRefusedError(
                    f"it knows {origin.ledger.namespace} from another store. {TWO_STORES_ADVICE}"
                )
        return f"{folder}{countdown(size)}-{root.hex()}"

    def statements(self, ledgers: Mapping[str, OpenCheckpoints]) -> list[Statement]:
        if not self.bucket.has_object_lock():
            reason = "has no Object Lock, so what it saw may have been deleted"
            return [Statement(self.label, ledger, 0, unchecked=reason) for ledger in ledgers]
        seen: list[Statement] = []
        remarks: list[Statement] = []
        newest: dict[Origin, StoredObject] = {}
        disturbances: dict[str, Disturbances] = {}
        for stored in self.bucket.objects(_FOLDER):
            parsed = _parse(stored.name)
            if parsed is None:
                continue
            origin, (_, size, root) = parsed
            ledger = str(origin.ledger)
            disturbances.setdefault(ledger, Disturbances()).look_at(stored)
            newest.setdefault(origin, stored)
            # A delete marker alone vouches for nothing. It is not locked, and can be put under any name.
            for first in stored.versions[:1]:
                seen.append(
                    Statement(self.label, ledger, size, root, store=origin.store, time=first.stored_at)
                )
        asked = filter(None, (Origin.parse(stored_origin(each) or "") for each in ledgers.values()))
        wanted = {(origin.store, origin.ledger.namespace) for origin in asked}
        for origin, stored in newest.items():
            if (origin.store, origin.ledger.namespace) in wanted:
                remarks += self._judge_lock(str(origin.ledger), stored)
        for ledger, found in disturbances.items():
            remarks += (Statement(self.label, ledger, 0, warning=phrase) for phrase in found.phrases())
        return sorted(seen, key=lambda each: (each.time or 0, each.size)) + remarks

    def _judge_lock(self, ledger: str, newest: StoredObject) -> Iterator[Statement]:
        """A ledger's newest witnessing covers all of its rows, so that is the lock which matters."""
        lock = self.bucket.lock_on(newest.name, newest.versions[0]) if newest.versions else None
        if lock is None:
            reason = "shows no lock on its newest record of this ledger, so later ones may have been deleted"
            yield Statement(self.label, ledger, 0, unchecked=reason)
        elif lock.until <= datetime.now(UTC):
            reason = f"locked its newest record of this ledger only {lock}, so later ones may be gone"
            yield Statement(self.label, ledger, 0, unchecked=reason)
        else:
            trusted = "its provider"
            if lock.mode != "compliance":
                trusted += ", and everyone who may bypass governance locks"
            remark = f"has locked its newest record of this ledger {lock}; that trusts {trusted}"
            yield Statement(self.label, ledger, 0, remark=remark)

    def _newest_in(self, folder: str) -> Checkpoint | None:
        listed = self.bucket.objects(folder, first_page=4)
        names = (_parse(stored.name) for stored in listed if stored.versions)
        return next((checkpoint for _, checkpoint in filter(None, names)), None)


def _parse(name: str) -> tuple[Origin, Checkpoint] | None:
    found = _NAME.fullmatch(name)
    origin = found and Origin.parse(f"arcaeon/{found[2]}/{found[1]}/{found[3]}")
    if not (found and origin and counted_down(found[4])):
        return None
    return origin, Checkpoint(str(origin), counted_down(found[4]), bytes.fromhex(found[5]))


def _require_extension(offer: Offer, held: Checkpoint) -> None:
    """Raise unless the offered ledger begins with the rows that the bucket has seen."""
    _, size, root = offer.checkpoint
    if held.size > size:
        raise Ahead(held.size)

    def extends(tree: LedgerTree) -> bool:
        return merkle.check_consistency(held.size, size, tree.consistency(held.size), held.root, root)

    if not (held.root == root if held.size == size else offer.with_tree(extends)):
        raise WitnessRefusedError(
            f"{offer.name} was rewritten at or before row {held.size:,}, which the bucket has seen"
        )
