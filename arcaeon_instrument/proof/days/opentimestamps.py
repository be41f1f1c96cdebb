"""OpenTimestamps: a path of hashes from a file to a Bitcoin block. It needs the `anchors` extra."""

import os
from collections.abc import Iterator, Sequence
from hashlib import sha256
from typing import Any, NamedTuple

from opentimestamps.core.notary import BitcoinBlockHeaderAttestation, PendingAttestation
from opentimestamps.core.op import OpAppend, OpSHA256
from opentimestamps.core.serialize import (
    BytesDeserializationContext,
    BytesSerializationContext,
    DeserializationError,
)
from opentimestamps.core.timestamp import DetachedTimestampFile, Timestamp

from arcaeon_instrument.errors import InvalidInputError, WitnessError
from arcaeon_instrument.proof.witnesses.connection import Connection

_ACCEPT = {"Accept": "application/vnd.opentimestamps.v1"}
_MAX_REPLY_BYTES, _MAX_FILE_BYTES = 10_000, 1 << 20
_EASIEST_TARGET = 0xFFFF << 208  # no block of Bitcoin's main chain took less work


class Attested(NamedTuple):
    height: int
    merkle_root: bytes


def stamp(data: bytes, calendars: Sequence[Connection]) -> bytes:
    """One calendar that answers is enough. None of them learns the file's digest."""
    detached = DetachedTimestampFile(OpSHA256(), Timestamp(sha256(data).digest()))
    tip = detached.timestamp.ops.add(OpAppend(os.urandom(16))).ops.add(OpSHA256())
    failures = []
    for calendar in calendars:
        try:
            answer = calendar.request("POST", "/digest", content=tip.msg, headers=_ACCEPT)
            tip.merge(_continuation(answer.status, answer.body, tip.msg))
        except WitnessError as error:
            failures.append(f"{calendar.url}: {error}")
    if len(failures) == len(calendars):
        raise WitnessError("; ".join(failures))
    return _encoded(detached)


def upgrade(stamped: bytes, calendars: Sequence[Connection]) -> bytes:
    """The file names its calendars, but only those that the user named are asked."""
    detached, allowed = _decoded(stamped), {calendar.url: calendar for calendar in calendars}
    for node in list(_nodes(detached.timestamp)):
        for pending in [each for each in node.attestations if isinstance(each, PendingAttestation)]:
            if calendar := allowed.get(pending.uri.rstrip("/")):
                try:
                    answer = calendar.request("GET", f"/timestamp/{node.msg.hex()}", headers=_ACCEPT)
                    node.merge(_continuation(answer.status, answer.body, node.msg))
                except WitnessError:
                    continue  # not in a block yet, or down; the stamp stays pending
    return _encoded(detached)


def attestations(stamped: bytes, data: bytes) -> list[Attested]:
    """Empty while it is pending. These are only claims until a header confirms one."""
    detached = _decoded(stamped)
    if detached.file_hash_op != OpSHA256() or detached.file_digest != sha256(data).digest():
        raise InvalidInputError("it is the SHA-256 timestamp of another file")
    found = detached.timestamp.all_attestations()
    return sorted(
        Attested(each.height, root) for root, each in found if isinstance(each, BitcoinBlockHeaderAttestation)
    )


def confirmed(attested: Attested, header: bytes) -> tuple[str, int] | None:
    """The block's hash and time, if this header holds the attested root and has its proof of work."""
    block = int.from_bytes(sha256(sha256(header).digest()).digest(), "little")
    bits = int.from_bytes(header[72:76], "little")
    target = (bits & 0xFFFFFF) << 8 * max(0, (bits >> 24) - 3)
    if header[36:68] != attested.merkle_root or not block <= target <= _EASIEST_TARGET:
        return None
    return f"{block:064x}", int.from_bytes(header[68:72], "little")


def _continuation(status: int, body: bytes, message: bytes) -> Any:
    if status != 200 or len(body) > _MAX_REPLY_BYTES:
        raise WitnessError(f"it answered {status}, with {len(body):,} bytes")
    try:
        return Timestamp.deserialize(BytesDeserializationContext(body), message)
    except (DeserializationError, ValueError) as error:
        raise WitnessError(f"its answer is no timestamp ({error})") from None


def _nodes(node: Any) -> Iterator[Any]:
    yield node
    for child in node.ops.values():
        yield from _nodes(child)


def _decoded(stamped: bytes) -> Any:
    try:
        if len(stamped) > _MAX_FILE_BYTES:
            raise ValueError("it is over 1 MiB")
        return DetachedTimestampFile.deserialize(BytesDeserializationContext(stamped))
    except (DeserializationError, ValueError) as error:
        raise InvalidInputError(f"it is not an OpenTimestamps file ({error})") from None


def _encoded(detached: Any) -> bytes:
    detached.serialize(context := BytesSerializationContext())
    return bytes(context.getbytes())
