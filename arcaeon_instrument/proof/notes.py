"""C2SP signed notes (c2sp.org/signed-note) and cosignatures (c2sp.org/tlog-cosignature), with Ed25519."""

import re
from base64 import b64decode, b64encode
from functools import lru_cache
from hashlib import sha256
from typing import NamedTuple

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from arcaeon_instrument.errors import InvalidInputError

LOG, COSIGNER = 0x01, 0x04
MOST_SIGNATURES = 100

_NAME = r"[^\s+\x00-\x1f]+"
_SIGNATURE_LINE = re.compile(rf"— ({_NAME}) (\S+)")
_VKEY = re.compile(rf"({_NAME})\+([0-9a-f]{{8}})\+(\S+)")
_FORBIDDEN = re.compile("[\x00-\x09\x0b-\x1f\ud800-\udfff]")


class BadNote(InvalidInputError):
    """A note, a key or a checkpoint is malformed, or a signature that has to hold does not."""


def to_base64(data: bytes) -> str:
    return b64encode(data).decode()


def from_base64(text: str) -> bytes:
    """Only the one spelling that encoding gives, so that no two texts mean the same."""
    try:
        if to_base64(data := b64decode(text, validate=True)) == text:
            return data
    except ValueError:
        pass
    raise BadNote(f"{text[:60]!r} is not base64")


class Signature(NamedTuple):
    name: str
    key_id: bytes
    value: bytes

    def __str__(self) -> str:
        return f"— {self.name} {to_base64(self.key_id + self.value)}\n"


def parse_signatures(lines: str) -> tuple[Signature, ...]:
    *each, rest = lines.split("\n", MOST_SIGNATURES)
    matches = [_SIGNATURE_LINE.fullmatch(line) for line in each]
    decoded = [(match[1], from_base64(match[2])) for match in matches if match]
    if rest or not each or len(decoded) < len(each) or any(len(data) < 5 for _, data in decoded):
        raise BadNote("its signature lines are malformed")
    return tuple(Signature(name, data[:4], data[4:]) for name, data in decoded)


class Note(NamedTuple):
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


class Key(NamedTuple):
    """A public key, written as a "vkey"."""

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
        if _FORBIDDEN.search(vkey) or not (match := _VKEY.fullmatch(vkey)):
            raise BadNote(f"{vkey[:60]!r} is not a key of the form NAME+ID+BASE64")
        data = from_base64(match[3])
        if len(data) != 33 or data[0] not in (LOG, COSIGNER):
            raise BadNote(f"the key of {match[1]} is not Ed25519, the only kind that this release checks")
        key = Key(match[1], data[0], data[1:])
        if key.id.hex() != match[2]:
            raise BadNote(f"the key of {key.name} does not match its id; it may have been copied wrongly")
        return key

    def signature_on(self, note: Note) -> Signature | None:
        """None if this key did not sign. Raises if a signature in its name is false."""
        own = [each for each in note.signatures if each.name == self.name and each.key_id == self.id]
        if not all(_holds(self, note.text, signature.value) for signature in own):
            raise BadNote(f"the signature of {self.name} is false")
        return own[0] if own else None


def time_of(cosignature: Signature) -> int:
    return int.from_bytes(cosignature.value[:8])


def _cosigned_text(text: str, seconds: int) -> bytes:
    return f"cosignature/v1\ntime {seconds}\n{text}".encode()


@lru_cache(maxsize=16)  # an idle ledger's checkpoint is cosigned again and again
def _holds(key: Key, text: str, value: bytes) -> bool:
    message = text.encode()
    if key.kind == COSIGNER:
        seconds, value = int.from_bytes(value[:8]), value[8:]
        if not 0 < seconds < 1 << 63:
            return False
        message = _cosigned_text(text, seconds)
    try:
        Ed25519PublicKey.from_public_bytes(key.public).verify(value, message)
    except (InvalidSignature, ValueError):
        return False
    return True


class Signer:
    def __init__(self, name: str, kind: int, secret: bytes) -> None:
        if not re.fullmatch(_NAME, name):
            raise BadNote(f"{name!r} cannot name a key: use no spaces and no '+'")
        self._private = Ed25519PrivateKey.from_private_bytes(secret)
        self.key = Key(name, kind, self._private.public_key().public_bytes_raw())

    def sign(self, text: str) -> Note:
        return Note(text, (Signature(self.key.name, self.key.id, self._private.sign(text.encode())),))

    def cosign(self, text: str, seconds: int) -> Signature:
        value = seconds.to_bytes(8) + self._private.sign(_cosigned_text(text, seconds))
        return Signature(self.key.name, self.key.id, value)
