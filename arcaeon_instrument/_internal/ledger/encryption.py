"""How content is encrypted: content keys, data keys, and the stored form of an envelope.

- The *content key* is an X25519 pair. Writers need only its public half, and readers need the private one.
- A *data key* is random, and serves one namespace, one set of subjects and one UTC day. It is stored only in
  wrapped form, which is encrypted to the public content key with HPKE (RFC 9180).
- An envelope is encrypted under a data key with AES-256-GCM. Its stored line starts with a header in the
  clear, which repeats what its row says and names the key. So a line can be copied as it is, and can be
  erased by someone who cannot read it.
"""

import os
import re
from collections.abc import Callable, Hashable
from typing import NamedTuple

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from arcaeon_instrument._internal import forks
from arcaeon_instrument._internal.bounded import BoundedDict

ENCRYPTED = b'{"key":"'  # An encrypted line starts with this, and a plain envelope does not.
KEY_ID = slice(len(ENCRYPTED), len(ENCRYPTED) + 32)
NONCE_BYTES = 12

PUBLIC_KEY = re.compile(r"x25519:[0-9a-f]{64}")
PRIVATE_KEY = re.compile(r"x25519-private:[0-9a-f]{64}")

_SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
_BEFORE_CIPHERTEXT = b',"encrypted":'
_MOST_CACHED_KEYS = 4096

_encode = msgspec.json.Encoder().encode
_decode_base64 = msgspec.json.Decoder(bytes).decode


class WrappedKey(msgspec.Struct, frozen=True):
    """A data key as the keyring holds it."""

    id: str
    subjects: list[str] | None  # These are pseudonyms. None means that they are not known.
    wrapped_to: str  # This is a public content key.
    wrapped: bytes


class DataKey(NamedTuple):
    """A data key that is ready for use."""

    stored: WrappedKey
    cipher: AESGCM


class ContentKey:
    """The private half of a content key. `public` is the other half, as text."""

    def __init__(self, text: str | None = None) -> None:
        """Read a key that matches `PRIVATE_KEY`, or make a new one."""
        # cryptography imports its backend, and sets up each algorithm under a lock, when they are first used.
        # A child that was forked meanwhile would wait for that lock for ever.
        with forks.postponed():
            if text is None:
                self._key = X25519PrivateKey.generate()
            else:
                self._key = X25519PrivateKey.from_private_bytes(_bytes_of(text))
            self.public = f"x25519:{self._key.public_key().public_bytes_raw().hex()}"

    def as_text(self) -> str:
        return f"x25519-private:{self._key.private_bytes_raw().hex()}"

    def unwrap(self, key: WrappedKey) -> bytes | None:
        """Return the secret of a data key, or None if its record is damaged."""
        try:
            with forks.postponed():
                secret = _SUITE.decrypt(key.wrapped, self._key, _purpose(key.id))
        except (InvalidTag, ValueError):
            return None
        return secret if len(secret) == 32 else None


def new_data_key(public_key: str, subjects: list[str] | None) -> DataKey:
    """Make a data key. It is random, because a key that could be derived again could not be destroyed."""
    key_id, secret = os.urandom(16).hex(), os.urandom(32)
    with forks.postponed():  # The reason is the same as in `ContentKey`.
        return DataKey(wrap(key_id, subjects, secret, public_key), AESGCM(secret))


def wrap(key_id: str, subjects: list[str] | None, secret: bytes, public_key: str) -> WrappedKey:
    with forks.postponed():
        recipient = X25519PublicKey.from_public_bytes(_bytes_of(public_key))
        wrapped = _SUITE.encrypt(secret, recipient, _purpose(key_id))
    return WrappedKey(key_id, subjects, public_key, wrapped)


def _purpose(key_id: str) -> bytes:
    """Return HPKE's `info`, which ties a wrapped key to its id."""
    return f"arcaeon data key\n{key_id}".encode()


def _bytes_of(key: str) -> bytes:
    return bytes.fromhex(key.partition(":")[2])


class ClearHeader(msgspec.Struct, gc=False):
    """The part of an encrypted line that anyone can read. GCM authenticates it as associated data."""

    key: str
    digest: str  # This is the SHA-256 of the envelope, which is salted. The row binds the same digest.
    call: str | None
    subjects: list[str] | None  # These are pseudonyms. None means that only the envelope names its subjects.
    kind: str


_decode_header = msgspec.json.Decoder(ClearHeader).decode


class Encrypter:
    """Encrypts one namespace's envelopes, and remembers the keys. One thread at a time may use it.

    `new_key(day, subjects)` supplies each key. Its store must make that key durable no later than the first
    envelope, and must call `forget` before it stores an envelope under a key that an erasure has closed.
    """

    def __init__(self, new_key: Callable[[str, list[str] | None], DataKey]) -> None:
        self._new_key = new_key
        self._keys: BoundedDict[Hashable, DataKey] = BoundedDict(_MOST_CACHED_KEYS)

    def encrypt(self, envelope: bytes, header: ClearHeader, day: str, people: frozenset[str]) -> bytes:
        """Return the line to store, under the key of that day and those people. This sets `header.key`."""
        key = self._keys.get((day, people))
        if key is None:
            key = self._keys[day, people] = self._new_key(day, header.subjects)
        header.key = key.stored.id
        start = _encode(header)[:-1]
        nonce = os.urandom(NONCE_BYTES)
        ciphertext = _encode(nonce + key.cipher.encrypt(nonce, envelope, start))
        return b"".join((start, _BEFORE_CIPHERTEXT, ciphertext, b"}"))

    def forget(self) -> None:
        self._keys.clear()


def decrypt(line: bytes, cipher: AESGCM) -> bytes | None:
    """Return the envelope in a stored line, or None if the line is not as it was written."""
    start, _, rest = line.partition(_BEFORE_CIPHERTEXT)
    try:
        data = _decode_base64(rest[:-1])
        envelope = cipher.decrypt(data[:NONCE_BYTES], data[NONCE_BYTES:], start)
    except (InvalidTag, ValueError, msgspec.MsgspecError):
        return None
    return envelope if rest[-1:] == b"}" else None


def clear_header(line: bytes) -> ClearHeader | None:
    """Return the header of an encrypted line, even if its end is torn. Return None for any other line."""
    end = line.find(_BEFORE_CIPHERTEXT) if line.startswith(ENCRYPTED) else -1
    try:
        return _decode_header(line[:end] + b"}") if end > 0 else None
    except (ValueError, msgspec.MsgspecError):
        return None
