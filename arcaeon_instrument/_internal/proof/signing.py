"""Signing a ledger's checkpoints.

`CheckpointSigner` signs all that a namespace holds. The store lets one signer add each checkpoint, so every
checkpoint extends the one before it, whichever process signed that one. Every ledger has a key of its own,
which `signer_for` derives from the store's signing seed.
"""

import logging
from contextlib import closing, suppress
from typing import NamedTuple

from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from arcaeon_instrument._internal.ledger import clock
from arcaeon_instrument._internal.ledger.entries import Entry
from arcaeon_instrument._internal.ledger.lines import TAIL_BYTES, CheckpointRecord, newest_signed, tail_digest
from arcaeon_instrument._internal.ledger.names import LedgerName, newest_of_each
from arcaeon_instrument._internal.proof.ledger_tree import LedgerTree, with_tree
from arcaeon_instrument._internal.proof.notes import LOG, BadNote, Checkpoint, Origin, Signer
from arcaeon_instrument._internal.store.protocol import CheckpointLog, Overtaken, Settled, Store, Writer
from arcaeon_instrument._internal.store.rules import SIGNING_KEY_VARIABLE
from arcaeon_instrument.errors import ArcaeonError, DamagedLedgerError, InvalidInputError

_MOST_ATTEMPTS = 6

logger = logging.getLogger("arcaeon_instrument")


def signer_for(seed: bytes, origin: Origin) -> Signer:
    """Derive a ledger's signing key from the store's seed. C2SP lets one key sign only one log."""
    secret = HKDF(SHA256(), 32, salt=None, info=str(origin).encode()).derive(seed)
    return Signer(str(origin), LOG, secret)


def newest_record(store: Store, name: LedgerName) -> CheckpointRecord | None:
    """Return the record of a ledger's newest checkpoint, or None if it has never been signed."""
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
    """Sign the unsigned rows of these ledgers. This does nothing without the key, or on a reader's copy."""
    for name in newest_of_each(names):
        with suppress(ArcaeonError, OSError):
            if has_unsigned_rows(store, name):
                store.require_original()
                with closing(store.writer(name.namespace)) as writer:
                    CheckpointSigner(store, writer).checkpoint()


class CheckpointSigner(NamedTuple):
    """Signs the namespace that `writer` appends to.

    An agent sets `may_change_key`, because new rows are safer under another key than under none. A command
    leaves it off, so that running it on the wrong host cannot change a ledger's key.
    """

    store: Store
    writer: Writer
    may_change_key: bool = False

    def checkpoint(self) -> Settled:
        """Sign all that the namespace holds now, and return how far that is.

        If the ledger is damaged, it is left as it is and a new generation is started.
        """
        if not (self.store.makes_keys or self.store.signing_seed()):
            raise InvalidInputError(
                f"only a host with {SIGNING_KEY_VARIABLE} can sign in {self.store.location}"
            )
        named_key = False
        for _ in range(_MOST_ATTEMPTS):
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
            # The `key` row follows the key's first checkpoint, so the row proves that there was one.
            self.writer.append([Entry({"op": "key", "vkey": new_key})])
            named_key = True
        raise DamagedLedgerError(f"each new generation of {settled.name.namespace} is damaged at once")

    def require_key(self) -> None:
        """Raise if the ledger's key is not here. Call this before writing a row that has to be signed."""
        settled = self.writer.settle()
        self._signer(Origin(settled.store, settled.name), newest_record(self.store, settled.name))

    def rotate(self) -> LedgerName:
        """End the current generation, start the next one, and return the name of the one that ended."""
        self.require_key()
        # Most of the hashing is done here, before the rotation makes other writers wait.
        self.checkpoint()
        closed = self.writer.rotate(self._sign)
        self.checkpoint()
        return closed.name

    def _sign(self, settled: Settled) -> str | None:
        """Sign the settled rows. Return the verifier key if this was its first checkpoint, or else None."""
        try:
            while True:
                with suppress(Overtaken), self.store.signing(settled.name) as log:
                    return self._sign_next(settled, log)
        except (FileNotFoundError, BadNote) as error:
            raise DamagedLedgerError(
                f"the checkpoints of {settled.name} are lost or damaged ({error})"
            ) from None

    def _sign_next(self, settled: Settled, log: CheckpointLog) -> str | None:
        last = log.newest()
        signed = Checkpoint.in_note(last.checkpoint) if last else None

        def extend(tree: LedgerTree) -> str | None:
            tree.extend(settled.length)
            if signed and tree.size == signed.size:
                return None
            signer = self._signer(Origin(settled.store, settled.name), last)
            note = signer.sign(str(Checkpoint(signer.key.name, tree.size, tree.root())))
            tail = b"".join(tree.snapshot.chunks(max(0, tree.length - TAIL_BYTES), tree.length))
            vkey = str(signer.key)
            log.append(CheckpointRecord(clock.now(), str(note), vkey, tree.length, tail_digest(tail)))
            return None if last and last.vkey == vkey else vkey

        return with_tree(self.store, settled.name, signed, extend)

    def _signer(self, origin: Origin, last: CheckpointRecord | None) -> Signer:
        """Return the ledger's signer. Raise if there is no key, or if the key has changed and may not."""
        seed = self.store.signing_seed(create=self.may_change_key or last is None)
        signer = signer_for(seed, origin) if seed else None
        if signer and (last is None or last.vkey == str(signer.key)):
            return signer
        if not (signer and self.may_change_key):
            raise InvalidInputError(
                f"{origin.ledger} has a signing key that is not here; set the agent's {SIGNING_KEY_VARIABLE}"
            )
        logger.warning(
            "%s is now signed with another key; `verify` needs a trust file that lists it", origin.ledger
        )
        return signer
