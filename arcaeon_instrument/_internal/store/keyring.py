"""The rules about encryption that every kind of store follows.

They say where content keys come from, which public key a writer may use, how a reader gets from a stored line
to its data key, and how the receiver's inbox is encrypted. The ciphers are in `ledger.encryption`.
"""

import os
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Literal

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from arcaeon_instrument._internal.bounded import BoundedDict
from arcaeon_instrument._internal.forks import cached_property
from arcaeon_instrument._internal.ledger.encryption import (
    KEY_ID,
    NONCE_BYTES,
    PRIVATE_KEY,
    PUBLIC_KEY,
    ContentKey,
    WrappedKey,
)
from arcaeon_instrument._internal.store.files import PRIVATE_FILE, read_whole, write_whole
from arcaeon_instrument._internal.store.protocol import Inbox, PendingSpans, RecordedState, StoreReader
from arcaeon_instrument._internal.store.rules import RESTORED, WITHOUT_KEYRING
from arcaeon_instrument.errors import InvalidInputError

CONTENT_KEY_VARIABLE = "ARCAEON_CONTENT_KEY"
PUBLIC_KEY_VARIABLE = "ARCAEON_CONTENT_PUBLIC_KEY"
INBOX_KEY_VARIABLE = "ARCAEON_INBOX_KEY"

_MOST_UNWRAPPED_KEYS = 4096

# "encrypted" means that this host has no content key. "gone" means that the data key is absent or damaged.
NoCipher = Literal["encrypted", "gone"]


# Content keys


def find_content_keys(kept_at: Path | None) -> list[ContentKey]:
    """Return the private keys that the environment gives, or else those in the file `kept_at`.

    There are two while a rotation is under way. No message quotes the variable, since it may hold a key.
    """
    supplied = os.environ.get(CONTENT_KEY_VARIABLE, "").strip()
    if not supplied:
        return read_content_keys(kept_at) if kept_at and os.access(kept_at, os.R_OK) else []
    if os.path.isfile(supplied):
        return read_content_keys(Path(supplied))
    if keys := PRIVATE_KEY.findall(supplied):
        return list(map(ContentKey, keys))
    raise InvalidInputError(
        f"{CONTENT_KEY_VARIABLE} is neither a private content key nor the path of a file; "
        "give it the file that `content-key new` wrote"
    )


def read_content_keys(path: Path) -> list[ContentKey]:
    keys = PRIVATE_KEY.findall(read_whole(path).decode(errors="replace"))
    if not keys:
        raise InvalidInputError(f"{path} holds no private content key")
    return list(map(ContentKey, keys))


def write_content_keys(path: Path, keys: Sequence[ContentKey]) -> None:
    write_whole(path, "".join(f"{key.as_text()}\n" for key in keys).encode(), PRIVATE_FILE)


def expected_public_keys() -> list[str]:
    """Return the public keys that this host has been told to accept. If there are none, it accepts any."""
    keys = os.environ.get(PUBLIC_KEY_VARIABLE, "").replace(",", " ").split()
    if not all(map(PUBLIC_KEY.fullmatch, keys)):
        raise InvalidInputError(
            f"{PUBLIC_KEY_VARIABLE} must hold a public key, as `content-key show` prints it: "
            "x25519: and then 64 hex digits"
        )
    return keys


def key_to_wrap_to(public_keys: Sequence[str], location: str) -> str | None:
    """Return the store's current public key, or None if it has none. Refuse one that is not expected."""
    current = public_keys[0] if public_keys else None
    if current and not PUBLIC_KEY.fullmatch(current):
        raise InvalidInputError(f"the public content key of {location} is damaged; restore it")
    expected = expected_public_keys()
    if expected and current not in expected:
        has = f"the public content key {current}" if current else "no content key"
        raise InvalidInputError(
            f"{location} has {has}, and {PUBLIC_KEY_VARIABLE} names another; "
            "if the key was rotated on purpose, change the variable"
        )
    return current


def changed_meanwhile(location: str) -> InvalidInputError:
    return InvalidInputError(f"the content key of {location} has changed meanwhile; run this again")


# Reading


class Ciphers:
    """Finds the data keys of one namespace, and unwraps them.

    It remembers each answer, so it is meant for one piece of work. A new one sees the latest erasures.
    """

    def __init__(self, store: StoreReader, namespace: str) -> None:
        self._store, self._namespace = store, namespace
        self._keyring = store.keyring()
        self._found: BoundedDict[bytes, AESGCM | NoCipher] = BoundedDict(_MOST_UNWRAPPED_KEYS)

    def for_line(self, line: bytes, day: str) -> AESGCM | NoCipher:
        """Return the cipher of an encrypted line. Raise if this host has the wrong content key."""
        key_id = line[KEY_ID]
        found = self._found.get(key_id)
        if found is None:
            held = self._content_keys  # These are read first, so that a rotation cannot overtake the record.
            key = self._keyring.find(self._namespace, day, key_id.decode()) if key_id.isalnum() else None
            found = self._found[key_id] = self._unwrap(key, held) if key else self._without_a_data_key
        return found

    @cached_property
    def _without_a_data_key(self) -> NoCipher:
        """A store that was restored without its keyring has lost nothing, unless one is expected."""
        if self._content_keys or self._keyring.public_keys():
            return "gone"
        return "encrypted" if self._store.key_values(RESTORED).read(WITHOUT_KEYRING) else "gone"

    @cached_property
    def _content_keys(self) -> dict[str, ContentKey]:
        return {key.public: key for key in self._store.content_keys()}

    def _unwrap(self, key: WrappedKey, held: dict[str, ContentKey]) -> AESGCM | NoCipher:
        if held and key.wrapped_to not in held:
            # Since the key's file was read, `content-key` may have rewritten it, or taken it away.
            held_now = {each.public: each for each in self._store.content_keys()}
            if not held_now:
                held.clear()
            held |= held_now
        if not held:
            return "encrypted"
        if key.wrapped_to in held:
            secret = held[key.wrapped_to].unwrap(key)
            return AESGCM(secret) if secret else "gone"
        public_keys = self._keyring.public_keys()
        if key.wrapped_to in public_keys or held.keys().isdisjoint(public_keys):
            raise InvalidInputError(
                f"this is the wrong content key for {self._store.location}: its content needs the key whose "
                f"public half is {key.wrapped_to!a:.80}; check {CONTENT_KEY_VARIABLE}"
            )
        return "gone"  # This reader has the store's key, so the record is damaged or its key was given up.


# The inbox

_ENCRYPTED_SPANS = b"encrypted spans:"  # Spans that were stored in format 1 are plain JSON.
_SALT_BYTES = 16


class EncryptedInbox:
    """Encrypts the spans that go into an inbox, and decrypts those that come out.

    The receiver reads its own inbox, so the content key cannot serve here. `find_keys(create)` returns this
    host's inbox keys, of which the first one encrypts. If there is none, spans are stored as they are.
    """

    def __init__(self, inbox: Inbox, find_keys: Callable[[bool], list[bytes]]) -> None:
        self._inbox, self._find_keys = inbox, find_keys

    def add(self, spans: Sequence[PendingSpans]) -> None:
        if spans and (keys := self._find_keys(True)):
            spans = [each._replace(notes=_encrypt_spans(each, keys[0])) for each in spans]
        self._inbox.add(spans)

    def take(self, traces: Collection[str]) -> list[PendingSpans]:
        spans = self._inbox.take(traces)
        keys = self._find_keys(False) if spans else []
        return [each._replace(notes=decrypt_spans(each, keys)) for each in spans]

    def rooted(self, traces: Collection[str]) -> set[str]:
        return self._inbox.rooted(traces)

    def due(self, now: float, most: int) -> list[str]:
        return self._inbox.due(now, most)

    def traces(self, prefix: str, after: str, most: int) -> list[str]:
        return self._inbox.traces(prefix, after, most)

    def held(self) -> int:
        return self._inbox.held()

    def recorded(self, namespaces: Collection[str], ids: Collection[str]) -> dict[str, RecordedState]:
        return self._inbox.recorded(namespaces, ids)


def _encrypt_spans(spans: PendingSpans, key: bytes) -> bytes:
    salt, nonce = os.urandom(_SALT_BYTES), os.urandom(NONCE_BYTES)
    ciphertext = _inbox_cipher(key, salt).encrypt(nonce, spans.notes, spans.trace.encode())
    return b"".join((_ENCRYPTED_SPANS, salt, nonce, ciphertext))


def decrypt_spans(spans: PendingSpans, keys: list[bytes]) -> bytes:
    if not spans.notes.startswith(_ENCRYPTED_SPANS):
        return spans.notes
    data = spans.notes[len(_ENCRYPTED_SPANS) :]
    salt, data = data[:_SALT_BYTES], data[_SALT_BYTES:]
    for key in keys:
        try:
            cipher = _inbox_cipher(key, salt)
            return cipher.decrypt(data[:NONCE_BYTES], data[NONCE_BYTES:], spans.trace.encode())
        except (InvalidTag, ValueError):
            continue
    raise InvalidInputError(
        "the spans in the receiver's inbox were encrypted with a key that this host does not have; "
        f"set {INBOX_KEY_VARIABLE} as it was set for the receiver"
    )


def _inbox_cipher(key: bytes, salt: bytes) -> AESGCM:
    """Derive a key for one use. GCM allows a key 2**32 uses, which a busy receiver would reach in weeks."""
    return AESGCM(HKDF(SHA256(), 32, salt, b"arcaeon inbox").derive(key))
