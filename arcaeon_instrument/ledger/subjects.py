"""Pseudonyms: how a row says whom it concerns without naming them."""

import hmac
from functools import lru_cache
from hashlib import sha256


def key_fingerprint(subject_key: bytes) -> str:
    return sha256(b"arcaeon subject key\n" + subject_key).hexdigest()[:32]


def opening(subject_key: bytes, subject: str) -> bytes:
    """Whoever holds this and the id can find that subject's rows, and no others."""
    return hmac.digest(subject_key, _encoded(subject), "sha256")


def opened(subject_opening: bytes, subject: str) -> str:
    return sha256(subject_opening + _encoded(subject)).hexdigest()


@lru_cache(maxsize=1024)
def pseudonym(subject_key: bytes, subject: str) -> str:
    return opened(opening(subject_key, subject), subject)


def _encoded(subject: str) -> bytes:
    return subject.encode("utf-8", "surrogatepass")
