"""JSON, text and digests as the Arcaeon format defines them.

The format hashes JSON, so each value needs exactly one spelling. This module has the two canonical encodings,
the strict parser, the digests that are computed over them, and the repair of text that UTF-8 cannot store.
"""

import json
import re
from collections.abc import Mapping
from hashlib import sha256
from itertools import accumulate
from typing import Any

import msgspec

from arcaeon_instrument._internal.interrupts import reraise
from arcaeon_instrument.errors import InvalidInputError

Row = dict[str, Any]


MAX_DEPTH = 256
MAX_ROW_BYTES = 64 << 20


RAW_BYTES = "sha256:raw-bytes:v1"
JSON_C14N = "sha256:json-c14n:v1"
SUPPORTED_RECIPE_VERSIONS: dict[str, tuple[str, ...]] = {"raw-bytes": ("v1",), "json-c14n": ("v1",)}


_SHA256_HEX = re.compile("[0-9a-fA-F]{64}")

_STRING = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"?', re.DOTALL)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_encode_sorted = msgspec.json.Encoder(order="sorted").encode
_format = msgspec.json.format


class UnreadableJSON(InvalidInputError):
    """The bytes are not JSON that a ledger may hold. The message is the reason that a verdict gives."""


class DuplicateKey(UnreadableJSON):
    """The JSON repeats a key, so readers may disagree about it. `value` keeps each key's last value."""

    def __init__(self, key: str, value: Any) -> None:
        super().__init__(f"duplicate key {key!r}")
        self.value = value


def chain_body(value: Any) -> bytes:
    """Return the encoding that the chain hashes. This function is the definition of that encoding."""
    return json.dumps(value, sort_keys=True, ensure_ascii=False).encode("utf-8", "surrogatepass")


def plain_body(value: Any) -> bytes:
    """Return what `chain_body` does, five times as fast. Every float must pass `plain_float`."""
    return _format(_encode_sorted(value), indent=0)


def plain_float(text: str) -> float:
    """Read a float that msgspec and Python spell alike. Raise `ValueError` for any other."""
    value = float(text)
    if value and not 1e-4 <= abs(value) < 1e16:
        raise ValueError(text)
    return value


def c14n(value: Any) -> bytes:
    """Return the encoding `json-c14n:v1`, which has sorted keys and no spaces."""
    text = json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False, allow_nan=False)
    return text.encode()


def too_deep(text: bytes) -> bool:
    """Return whether JSON is nested deeper than `MAX_DEPTH`, without parsing it."""
    if text.count(b"{") + text.count(b"[") <= MAX_DEPTH:
        return False
    brackets = _STRING.sub(b"", text).translate(None, _NOT_BRACKETS)
    depths = accumulate(1 if bracket in b"[{" else -1 for bracket in brackets)
    return any(depth > MAX_DEPTH for depth in depths)


def parse(data: bytes) -> Any:
    """Read one JSON value as Python does, NaN included. Refuse a repeated key, and input past the limits."""
    if len(data) > MAX_ROW_BYTES:
        raise UnreadableJSON(f"longer than {MAX_ROW_BYTES >> 20} MiB")
    try:
        text = data.decode()
    except UnicodeDecodeError:
        raise UnreadableJSON("not UTF-8") from None
    if too_deep(data):
        raise UnreadableJSON(f"nested deeper than {MAX_DEPTH} levels")

    repeated: list[str] = []

    def build(pairs: list[tuple[str, Any]]) -> Row:
        built: Row = {}
        for key, value in pairs:
            if key in built:
                repeated.append(key)
            built[key] = value
        return built

    try:
        value = json.loads(text.strip(), object_pairs_hook=build)
    except ValueError as error:
        raise UnreadableJSON("unparseable") from error
    if repeated:
        raise DuplicateKey(repeated[0], value)
    return value


def digest_bytes(data: bytes) -> str:
    """Return the digest of bytes. Like every digest here, it starts with the name of its recipe."""
    return f"{RAW_BYTES}:{sha256(data).hexdigest()}"


def digest_json(value: Any) -> str:
    """Return the digest of a value's canonical JSON."""
    return f"{JSON_C14N}:{sha256(c14n(value)).hexdigest()}"


def artefact(recipe: str, hex_digest: str, name: str | None, bound_at: str, source_meta: Row) -> Row:
    """Return the object by which a row binds something that is stored elsewhere."""
    return {
        "subject": {"name": name, "digest": {"sha256": hex_digest}},
        "recipe": recipe,
        "digest": f"{recipe}:{hex_digest}",
        "bound_at": bound_at,
        "source_meta": source_meta,
    }


def check_artefact(bound: Any) -> tuple[str | None, str | None, str]:
    """Check an artefact's digest for consistency, without fetching anything.

    Return its recipe, the reason for a failure (or None), and a note that explains the failure.
    """
    digest = bound.get("digest") if isinstance(bound, Mapping) else None
    if not isinstance(digest, str) or digest.count(":") != 3:
        return None, "malformed_digest", "an artefact needs a digest of the form algorithm:recipe:version:hex"
    recipe, _, hex_digest = digest.rpartition(":")
    algorithm, name, version = recipe.split(":")
    if algorithm != "sha256":
        return recipe, "unknown_algorithm", f"this release cannot compute {algorithm!r}"
    if name not in SUPPORTED_RECIPE_VERSIONS:
        return recipe, "unknown_recipe", f"this release does not know the recipe {name!r}"
    if version not in SUPPORTED_RECIPE_VERSIONS[name]:
        return recipe, "unknown_recipe_version", f"this release does not know {name} {version!r}"
    if not _SHA256_HEX.fullmatch(hex_digest):
        return recipe, "malformed_digest", "a SHA-256 digest has 64 hex digits"
    match bound:
        case {"subject": {"digest": {"sha256": repeated}}} if str(repeated).lower() != hex_digest.lower():
            return recipe, "subject_digest_mismatch", "subject.digest.sha256 differs from the digest"
    return recipe, None, ""


def is_fingerprint(value: object) -> bool:
    """Return whether this is the size and digest that an envelope keeps in place of a value."""
    return (
        type(value) is dict
        and value.keys() - {"truncated", "start"} == {"size", "digest"}
        and str(value["digest"]).startswith((RAW_BYTES, JSON_C14N))
    )


def storable(text: str) -> str:
    """Return the text with every lone surrogate escaped, because UTF-8 has no bytes for one."""
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError:
        return text.encode("utf-8", "backslashreplace").decode()
    return text


def type_name(value: object) -> str:
    return storable(type(value).__name__)


def error_text(error: BaseException) -> str:
    """Return an exception's type and message, even if its `__str__` fails."""
    try:
        message = str(error)
    except Exception as failure:
        reraise(failure)
        message = "<its message cannot be printed>"
    return f"{type_name(error)}: {message}" if message else type_name(error)
