"""The C2SP text formats that carry signatures.

A *signed note* (c2sp.org/signed-note) is a text followed by signature lines. A *checkpoint*
(c2sp.org/tlog-checkpoint) is the text of such a note: it gives a log's name (its *origin*), size and
Merkle root. A *cosignature* (c2sp.org/tlog-cosignature) is a witness's dated signature on a checkpoint.

This module defines notes first, then checkpoints and the proofs that travel with them, and then the keys
that verify and sign. Parsing never checks a signature: only `Key.signature_on` does.
"""

import re
from base64 import b64decode, b64encode
from collections.abc import Iterable
from functools import lru_cache
from hashlib import sha256
from typing import NamedTuple

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.mldsa import MLDSA44PublicKey

from arcaeon_instrument._internal.ledger.canonical import Row
from arcaeon_instrument._internal.ledger.names import LedgerName
from arcaeon_instrument.errors import InvalidInputError

# These are the kinds of key, by the type byte that C2SP gives them.
LOG = 0x01  # An Ed25519 key signs the text of the note.
COSIGNER = 0x04  # An Ed25519 key signs the time and the text.
MLDSA_COSIGNER = 0x06  # An ML-DSA-44 key signs the time and the fields of the checkpoint.
_PUBLIC_KEY_BYTES = {LOG: 32, COSIGNER: 32, MLDSA_COSIGNER: 1312}

MOST_SIGNATURES = 100

_NAME = r"[^\s+\x00-\x1f]+"
_SIGNATURE_LINE = re.compile(rf"— ({_NAME}) (\S+)")
_VKEY = re.compile(rf"({_NAME})\+([0-9a-f]{{8}})\+(\S+)")
_FORBIDDEN = re.compile("[\x00-\x09\x0b-\x1f\ud800-\udfff]")

_NUMBER = "(0|[1-9][0-9]{0,17})"
_ORIGIN = re.compile(r"arcaeon/([0-9a-f]{32})/([^/@]+)/([1-9][0-9]{0,8})")
_CHECKPOINT = re.compile(rf"([^\n]+)\n{_NUMBER}\n([^\n]+)\n(?:[^\n]+\n)*")
_HASHES_AND_NOTE = r"((?:[^\n]+\n){0,63})\n(.*)"
_REQUEST = re.compile(rf"old {_NUMBER}\n{_HASHES_AND_NOTE}", re.DOTALL)
_PROOF_HEADER = "c2sp.org/tlog-proof@v1"
_PROOF = re.compile(
    rf"{re.escape(_PROOF_HEADER)}\n(?:extra [^\n]*\n)?index {_NUMBER}\n{_HASHES_AND_NOTE}", re.DOTALL
)


class BadNote(InvalidInputError):
    """A note, a key or a checkpoint is malformed, or a signature is false."""


def to_base64(data: bytes) -> str:
    return b64encode(data).decode()


def from_base64(text: str) -> bytes:
    """Decode base64. Only the canonical spelling is accepted, so that no two texts mean the same."""
    try:
        data = b64decode(text, validate=True)
    except ValueError:
        data = None
    if data is None or to_base64(data) != text:
        raise BadNote(f"{text[:60]!r} is not base64")
    return data


class Signature(NamedTuple):
    """One signature line of a note."""

    name: str
    key_id: bytes
    value: bytes

    def __str__(self) -> str:
        return f"— {self.name} {to_base64(self.key_id + self.value)}\n"


def time_of(cosignature: Signature) -> int:
    """Return the Unix time, in seconds, at which a witness made this cosignature."""
    return int.from_bytes(cosignature.value[:8])


def parse_signatures(text: str) -> tuple[Signature, ...]:
    """Parse one or more signature lines, up to `MOST_SIGNATURES`."""
    *lines, rest = text.split("\n", MOST_SIGNATURES)
    signatures = []
    for line in lines:
        match = _SIGNATURE_LINE.fullmatch(line)
        if match and len(data := from_base64(match[2])) > 4:
            signatures.append(Signature(match[1], data[:4], data[4:]))
    if rest or not lines or len(signatures) < len(lines):
        raise BadNote("its signature lines are malformed")
    return tuple(signatures)


class Note(NamedTuple):
    """A text and its signatures, which have not been checked."""

    text: str
    signatures: tuple[Signature, ...]

    def __str__(self) -> str:
        return f"{self.text}\n{''.join(map(str, self.signatures))}"

    @staticmethod
    def parse(note: str) -> "Note":
        text, blank_line, signatures = note.rpartition("\n\n")
        if not blank_line or _FORBIDDEN.search(note):
            raise BadNote("it is not a signed note")
        return Note(text + "\n", parse_signatures(signatures))


class Origin(NamedTuple):
    """The name that a ledger has in its checkpoints. It includes the store's random id."""

    store: str
    ledger: LedgerName

    def __str__(self) -> str:
        return f"arcaeon/{self.store}/{self.ledger.namespace}/{self.ledger.generation}"

    @staticmethod
    def parse(text: str) -> "Origin | None":
        """Return None for the origin of a log that is not one of our ledgers."""
        found = _ORIGIN.fullmatch(text)
        if not (found and LedgerName.parse(found[2])):
            return None
        return Origin(found[1], LedgerName(found[2], int(found[3])))

    @staticmethod
    def of(opening: Row | None) -> "Origin | None":
        """Return the origin that a ledger's first row states, or None if it is no `ledger.open` row."""
        match opening:
            case {"op": "ledger.open", "store": store, "namespace": namespace, "generation": generation}:
                return Origin.parse(f"arcaeon/{store}/{namespace}/{generation}")
        return None


class Checkpoint(NamedTuple):
    """The claim that the first `size` rows of a log have this Merkle root."""

    origin: str
    size: int
    root: bytes

    def __str__(self) -> str:
        return f"{self.origin}\n{self.size}\n{to_base64(self.root)}\n"

    @staticmethod
    def in_note(note: Note | str) -> "Checkpoint":
        """Return the checkpoint that is the text of a note. This checks no signature."""
        if isinstance(note, str):
            note = Note.parse(note)
        return Checkpoint.parse(note.text)

    @staticmethod
    def parse(text: str) -> "Checkpoint":
        found = _CHECKPOINT.fullmatch(text)
        if not found:
            raise BadNote("it is not a checkpoint")
        return Checkpoint(found[1], int(found[2]), _parse_hash(found[3]))


class Consistency(NamedTuple):
    """A checkpoint with the proof that it extends an older one.

    Its text is the body of an `add-checkpoint` request (c2sp.org/tlog-witness).
    """

    old: int
    proof: list[bytes]
    note: Note

    def __str__(self) -> str:
        return f"old {self.old}\n{_hash_lines(self.proof)}\n{self.note}"

    @staticmethod
    def parse(text: str) -> "Consistency":
        return Consistency(*_parse_proof(_REQUEST, text, "an add-checkpoint request"))


class Inclusion(NamedTuple):
    """A checkpoint with the proof that it covers one row. Its text is a c2sp.org/tlog-proof file."""

    position: int
    proof: list[bytes]
    note: Note

    def __str__(self) -> str:
        return f"{_PROOF_HEADER}\nindex {self.position}\n{_hash_lines(self.proof)}\n{self.note}"

    @staticmethod
    def parse(text: str) -> "Inclusion":
        return Inclusion(*_parse_proof(_PROOF, text, "an inclusion proof"))


def _parse_proof(pattern: re.Pattern[str], text: str, what: str) -> tuple[int, list[bytes], Note]:
    """Parse the layout that both kinds of proof share: a number, some hashes and a note."""
    found = pattern.fullmatch(text)
    if not found:
        raise BadNote(f"it is not {what}")
    hashes = [_parse_hash(line) for line in found[2].split("\n")[:-1]]
    return int(found[1]), hashes, Note.parse(found[3])


def _hash_lines(hashes: Iterable[bytes]) -> str:
    return "".join(f"{to_base64(each)}\n" for each in hashes)


def _parse_hash(text: str) -> bytes:
    data = from_base64(text)
    if len(data) != 32:
        raise BadNote("a hash must have 32 bytes")
    return data


class Key(NamedTuple):
    """A public key. Its text is a C2SP verifier key, or "vkey": `NAME+ID+BASE64`."""

    name: str
    kind: int
    public: bytes

    def __str__(self) -> str:
        return f"{self.name}+{self.id.hex()}+{to_base64(bytes([self.kind]) + self.public)}"

    @property
    def id(self) -> bytes:
        return sha256(f"{self.name}\n".encode() + bytes([self.kind]) + self.public).digest()[:4]

    @staticmethod
    @lru_cache(maxsize=256)
    def parse(vkey: str) -> "Key":
        match = _VKEY.fullmatch(vkey)
        if not match or _FORBIDDEN.search(vkey):
            raise BadNote(f"{vkey[:60]!r} is not a key of the form NAME+ID+BASE64")
        data = from_base64(match[3])
        key = Key(match[1], data[0], data[1:])
        if len(key.public) != _PUBLIC_KEY_BYTES.get(key.kind):
            raise BadNote(f"the key of {key.name} is neither an Ed25519 key nor an ML-DSA-44 key")
        if key.id.hex() != match[2]:
            raise BadNote(f"the key of {key.name} does not match its id; it may have been copied wrongly")
        return key

    def signature_on(self, note: Note) -> Signature | None:
        """Return this key's signature on the note, or None if it has none there.

        Raises `BadNote` if a signature in this key's name is false.
        """
        own = [each for each in note.signatures if each.name == self.name and each.key_id == self.id]
        if not all(_is_valid(self, note.text, signature.value) for signature in own):
            raise BadNote(f"the signature of {self.name} is false")
        return own[0] if own else None


@lru_cache(maxsize=16)  # A cosigned record repeats the log's signature from the record before it.
def _is_valid(key: Key, text: str, value: bytes) -> bool:
    """Return whether `value` is this key's signature on the text."""
    seconds, cosignature = int.from_bytes(value[:8]), value[8:]
    try:
        if key.kind == LOG:
            Ed25519PublicKey.from_public_bytes(key.public).verify(value, text.encode())
        elif not 0 < seconds < 1 << 63:
            return False
        elif key.kind == COSIGNER:
            message = _ed25519_cosigned_message(text, seconds)
            Ed25519PublicKey.from_public_bytes(key.public).verify(cosignature, message)
        else:
            message = _mldsa_cosigned_message(key.name, text, seconds)
            MLDSA44PublicKey.from_public_bytes(key.public).verify(cosignature, message)
    except (InvalidSignature, ValueError):
        return False
    except UnsupportedAlgorithm as error:
        # This is not a `BadNote`, because nothing is known to be wrong with the signature.
        raise InvalidInputError(f"this build of cryptography cannot check {key.name}: {error}") from None
    return True


def _ed25519_cosigned_message(text: str, seconds: int) -> bytes:
    return f"cosignature/v1\ntime {seconds}\n{text}".encode()


def _mldsa_cosigned_message(name: str, text: str, seconds: int) -> bytes:
    """Return the `cosigned_message` structure of c2sp.org/tlog-cosignature for a whole checkpoint.

    Raises `ValueError` for a checkpoint with extension lines, because the signature would not cover them.
    """
    checkpoint = Checkpoint.parse(text)
    if str(checkpoint) != text:
        raise BadNote("an ML-DSA-44 cosignature does not cover extension lines")
    first_leaf = 0
    fields = (
        b"subtree/v1\n\0",
        _with_length(name.encode()),
        seconds.to_bytes(8),
        _with_length(checkpoint.origin.encode()),
        first_leaf.to_bytes(8),
        checkpoint.size.to_bytes(8),
        checkpoint.root,
    )
    return b"".join(fields)


def _with_length(data: bytes) -> bytes:
    """Put a length byte before the data. Raises `ValueError` for more than 255 bytes."""
    return bytes([len(data)]) + data


class Signer:
    """An Ed25519 private key, which signs as a log (`LOG`) or cosigns as a witness (`COSIGNER`)."""

    def __init__(self, name: str, kind: int, secret: bytes) -> None:
        if not re.fullmatch(_NAME, name):
            raise BadNote(f"{name!r} cannot name a key: use no spaces and no '+'")
        self._private = Ed25519PrivateKey.from_private_bytes(secret)
        self.key = Key(name, kind, self._private.public_key().public_bytes_raw())

    def sign(self, text: str) -> Note:
        signature = Signature(self.key.name, self.key.id, self._private.sign(text.encode()))
        return Note(text, (signature,))

    def cosign(self, text: str, seconds: int) -> Signature:
        value = seconds.to_bytes(8) + self._private.sign(_ed25519_cosigned_message(text, seconds))
        return Signature(self.key.name, self.key.id, value)
