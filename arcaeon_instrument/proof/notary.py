"""Signing checkpoints. Each one extends the one before, whichever process signed that."""

import logging
from contextlib import closing, suppress
from typing import NamedTuple

from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from arcaeon_instrument.errors import ArcaeonError, DamagedLedgerError, InvalidInputError
from arcaeon_instrument.ledger import clock
from arcaeon_instrument.ledger.checkpoint_records import (
    TAIL_BYTES,
    CheckpointRecord,
    newest_signed,
    tail_digest,
)
from arcaeon_instrument.ledger.entries import Entry
from arcaeon_instrument.ledger.names import LedgerName, newest_of_each
from arcaeon_instrument.proof.checkpoints import Checkpoint, Origin
from arcaeon_instrument.proof.ledger_tree import LedgerTree, with_tree
from arcaeon_instrument.proof.notes import LOG, BadNote, Signer
from arcaeon_instrument.store.keys import SIGNING_KEY_VARIABLE
from arcaeon_instrument.store.protocol import CheckpointLog, Settled, Store, Writer

logger = logging.getLogger("arcaeon_instrument")


def signer_for(seed: bytes, origin: Origin) -> Signer:
    """C2SP allows a key one log only, so each origin's is derived from the store's seed."""
    return Signer(str(origin), LOG, HKDF(SHA256(), 32, salt=None, info=str(origin).encode()).derive(seed))


def newest_record(store: Store, name: LedgerName) -> CheckpointRecord | None:
    try:
        with store.checkpoints(name) as snapshot:
            return newest_signed(snapshot.lines_backward())
    except FileNotFoundError:
        return None


def has_unsigned_rows(store: Store, name: LedgerName) -> bool:
    record = newest_record(store, name)
    try:
        with store.snapshot(name) as snapshot:
            return snapshot.size > (record.length if record else 0)
    except FileNotFoundError:
        return False


def sign_if_possible(store: Store, names: list[LedgerName]) -> None:
    """For a command that needs rows signed. Without the key, or on a reader's copy, nothing happens."""
    for name in newest_of_each(names):
        with suppress(ArcaeonError, OSError):
            if has_unsigned_rows(store, name):
                store.require_original()
                with closing(store.writer(name.namespace)) as writer:
                    Notary(store, writer).checkpoint()


class Notary(NamedTuple):
    """An agent signs with whatever key it has, to protect new rows. A command may not change the key."""

    store: Store
    writer: Writer
    may_change_key: bool = False

    def checkpoint(self) -> Settled:
        """Sign all that the namespace holds now. A damaged ledger is left as it is, for a new generation."""
        if not (self.store.makes_keys or self.store.signing_seed()):
            raise InvalidInputError(
                f"only a host with {SIGNING_KEY_VARIABLE} can sign in {self.store.location}"
            )
        named_key = False
        for _ in range(6):
            settled = self.writer.settle()
            try:
                new_key = self._sign(settled)
            except DamagedLedgerError as damage:
                logger.error(
                    "%s. Nothing more is signed over it; %s takes its place", damage, settled.name.next()
                )
                self.writer.abandon(settled)
                continue
            if named_key or not new_key:
                return settled
            # After its checkpoint, so that a `key` row shows that there was one.
            self.writer.append([Entry({"op": "key", "vkey": new_key})])
            named_key = True
        raise DamagedLedgerError(f"each new generation of {settled.name.namespace} is damaged at once")

    def require_key(self) -> None:
        """Refuse now, rather than after writing a row that could not be signed."""
        settled = self.writer.settle()
        self._signer(Origin(settled.store, settled.name), newest_record(self.store, settled.name))

    def rotate(self) -> LedgerName:
        """Gives the generation that has ended."""
        self.require_key()
        self.checkpoint()  # the bulk of the hashing, before any writer has to wait
        closed = self.writer.rotate(self._sign)
        self.checkpoint()
        return closed.name

    def _sign(self, settled: Settled) -> str | None:
        """Gives the key, if the last checkpoint had another."""
        try:
            with self.store.signing(settled.name) as log:
                return self._sign_locked(settled, log)
        except (FileNotFoundError, BadNote) as error:
            raise DamagedLedgerError(
                f"the checkpoints of {settled.name} are lost or damaged ({error})"
            ) from None

    def _sign_locked(self, settled: Settled, log: CheckpointLog) -> str | None:
        last = log.newest()
        signed = Checkpoint.in_note(last.checkpoint) if last else None

        def extend(tree: LedgerTree) -> str | None:
            tree.extend(settled.length)
            if signed and tree.size == signed.size:
                return None
            signer = self._signer(Origin(settled.store, settled.name), last)
            note = signer.sign(str(Checkpoint(signer.key.name, tree.size, tree.root())))
            tail = tail_digest(b"".join(tree.snapshot.chunks(max(0, tree.length - TAIL_BYTES), tree.length)))
            log.append(CheckpointRecord(clock.now(), str(note), str(signer.key), tree.length, tail))
            return None if last and last.vkey == str(signer.key) else str(signer.key)

        return with_tree(self.store, settled.name, signed, extend)

    def _signer(self, origin: Origin, last: CheckpointRecord | None) -> Signer:
        seed = self.store.signing_seed(create=self.may_change_key or last is None)
        signer = signer_for(seed, origin) if seed else None
        if signer and (last is None or last.vkey == str(signer.key)):
            return signer
        if not (signer and self.may_change_key):
            raise InvalidInputError(
                f"{origin.ledger} has a signing key that is not here; set the agent's {SIGNING_KEY_VARIABLE}"
            )
        logger.warning(
            "%s is now signed with another key; `verify` will ask who vouches for it", origin.ledger
        )
        return signer
