"""JSON as the Arcaeon format reads and writes it."""

import json
import re
from itertools import accumulate
from typing import Any

import msgspec

from arcaeon_instrument.errors import InvalidInputError

Row = dict[str, Any]

MAX_DEPTH = 256
MAX_ROW_BYTES = 64 << 20

_STRING = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"?', re.DOTALL)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_encode_sorted = msgspec.json.Encoder(order="sorted").encode
_format = msgspec.json.format


class UnreadableJSON(InvalidInputError):
    """The message is the reason, as a verdict words it."""


class DuplicateKey(UnreadableJSON):
    """The text is valid JSON that readers may disagree on. `value` keeps each key's last value."""

    def __init__(self, key: str, value: Any) -> None:
        super().__init__(f"duplicate key {key!r}")
        self.value = value


def chain_body(value: Any) -> bytes:
    """The encoding that the chain hashes. This is its definition."""
    return json.dumps(value, sort_keys=True, ensure_ascii=False).encode("utf-8", "surrogatepass")


def plain_body(value: Any) -> bytes:
    """`chain_body`, five times as fast, for values whose floats pass `plain_float`."""
    return _format(_encode_sorted(value), indent=0)


def plain_float(text: str) -> float:
    """Read a float that msgspec and Python spell alike, and refuse any other."""
    value = float(text)
    if value and not 1e-4 <= abs(value) < 1e16:
        raise ValueError(text)
    return value


def c14n(value: Any) -> bytes:
    """The encoding `json-c14n:v1`."""
    text = json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False, allow_nan=False)
    return text.encode()


def too_deep(text: bytes) -> bool:
    if text.count(b"{") + text.count(b"[") <= MAX_DEPTH:
        return False
    brackets = _STRING.sub(b"", text).translate(None, _NOT_BRACKETS)
    depths = accumulate(1 if bracket in b"[{" else -1 for bracket in brackets)
    return any(depth > MAX_DEPTH for depth in depths)


def parse(data: bytes) -> Any:
    """Read one JSON value as Python does (NaN included), within the limits and with no repeated key."""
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
