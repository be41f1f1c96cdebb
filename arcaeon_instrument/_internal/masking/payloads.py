"""What an envelope keeps of a call's values: a masked copy within a size limit, or only digests."""

from typing import Any

import msgspec

from arcaeon_instrument._internal.ledger.canonical import JSON_C14N, RAW_BYTES, c14n, digest_bytes
from arcaeon_instrument._internal.masking.masker import Masker
from arcaeon_instrument._internal.masking.values import KEPT_START_BYTES, MAX_VALUE_BYTES

_encode = msgspec.json.Encoder().encode


def envelope_data(values: dict[str, Any], masker: Masker, *, content: bool) -> bytes:
    """Return the JSON of an envelope's `data`. Without `content`, each value is replaced by its digest."""
    if content and _is_small_and_plain(values) and masker.can_pass(encoded := _encode(values)):
        if "arguments" in values:
            masker.shown = encoded
        return encoded
    data = masker.mask(values)
    if not content:
        return _encode({name: fingerprint(value)[1] for name, value in data.items()})
    if len(encoded := _encode(data)) > MAX_VALUE_BYTES:
        return _encode({name: _within_limit(value) for name, value in data.items()})
    return encoded


def _is_small_and_plain(members: dict[Any, Any], depth: int = 2) -> bool:
    """Return whether a dict is short ASCII JSON as it stands. Most arguments are, and need no copy."""
    if len(members) > 16:
        return False
    for key, value in members.items():
        kind = type(value)
        if kind is str:
            plain = len(value) < 2048 and value.isascii()
        elif kind is int:
            plain = -(10**12) < value < 10**12
        elif kind is dict:
            plain = depth > 1 and _is_small_and_plain(value, depth - 1)
        else:
            plain = value is None or kind is bool
        if not (plain and type(key) is str and len(key) < 100 and key.isascii()):
            return False
    return True


def _within_limit(value: Any) -> Any:
    excess = len(value.encode() if isinstance(value, str) else _encode(value)) - MAX_VALUE_BYTES
    if excess <= 0:
        return value
    if isinstance(value, dict):
        # Cut the largest members alone, so that an amount beside a long attachment stays readable.
        members = dict(value)
        sizes = sorted(((len(_encode(member)), name) for name, member in value.items()), reverse=True)
        room = min(KEPT_START_BYTES, MAX_VALUE_BYTES // (8 * len(value)))  # Escapes make a start longer.
        for size, name in sizes:
            if size > 2 * room + 200:
                members[name] = _cut(value[name], room)
                excess -= size - len(_encode(members[name]))
                if excess <= 0:
                    return members
    return _cut(value)


def _cut(value: Any, room: int = KEPT_START_BYTES) -> dict[str, Any]:
    whole, named = fingerprint(value)
    return {"truncated": True, "start": whole[:room].decode("utf-8", "ignore"), **named}


def fingerprint(value: Any) -> tuple[bytes, dict[str, Any]]:
    """Return a value's bytes, with their size and digest. Text is UTF-8, so it compares with a file."""
    whole, recipe = (value.encode(), RAW_BYTES) if isinstance(value, str) else (c14n(value), JSON_C14N)
    return whole, {"size": len(whole), "digest": digest_bytes(whole).replace(RAW_BYTES, recipe)}
