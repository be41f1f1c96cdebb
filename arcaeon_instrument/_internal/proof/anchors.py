"""Anchors: outside timestamps that show that a sealed day's file existed at a certain time.

There are two kinds. An OpenTimestamps stamp (`.ots`) is a path of hashes from the file to a Bitcoin block.
It starts as *pending* at a calendar server, and is *upgraded* once the calendar has put it in a block. An
RFC 3161 token (`.tsr`) is the signature of a timestamp authority.

`Anchors` gets both for a store's days. The functions after it make and check each kind. They import their
libraries only when called, because those come with the optional `anchors` extra.
"""

import logging
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from hashlib import sha256
from importlib import import_module
from typing import Any, NamedTuple

from arcaeon_instrument._internal import forks
from arcaeon_instrument._internal.ledger import clock
from arcaeon_instrument._internal.proof.day_files import (
    ON_TIME_SECONDS,
    Anchor,
    Listed,
    days_on,
    listed_for,
    read_index,
    require_anchors_extra,
    seconds_after,
    write_index,
)
from arcaeon_instrument._internal.proof.http import Answer, Connection, Unavailable
from arcaeon_instrument._internal.store.protocol import KeyValueStore, Store
from arcaeon_instrument.errors import InvalidInputError, WitnessError

# The usual public addresses are pools, whose stamps name another server: the calendar that took the
# digest. That URL comes from outside, so it is followed only if the user named it or if it matches this
# pattern. The official OpenTimestamps client follows the same hosts.
PUBLIC_CALENDARS = re.compile(
    r"https://[a-z0-9-]+(\.[a-z0-9-]+)*\.calendar\.(opentimestamps\.org|eternitywall\.com|catallaxy\.com)"
)

_OTS_HEADERS = {"Accept": "application/vnd.opentimestamps.v1"}
_MAX_CALENDAR_ANSWER_BYTES = 10_000
_MAX_STAMP_BYTES = 1 << 20
_EASIEST_TARGET = 0xFFFF << 208  # No block of Bitcoin's main chain took less work than this.

logger = logging.getLogger("arcaeon_instrument")


class Anchors:
    """Gets anchors from these OpenTimestamps calendars and from this RFC 3161 authority."""

    def __init__(self, calendars: Iterable[str] = (), authority: str | None = None) -> None:
        self._calendars = [Connection(url) for url in calendars]
        self._followed = {calendar.url: calendar for calendar in self._calendars}
        self._authority = Connection(authority) if authority else None
        if self._calendars or self._authority:
            require_anchors_extra()

    def bring_up_to_date(self, store: Store) -> tuple[dict[str, Listed], list[str]]:
        """List new days in the index, get the anchors that are missing, and upgrade the pending ones.

        Returns the index, and a message for each thing that failed.
        """
        files = store.key_values("days")
        failures = []
        with store.sealing():
            known = read_index(files)
            index = {day: known.get(day) or listed_for(files, day) for day in days_on(files)}
            newest_first = list(reversed(index.values()))
            if self._calendars:
                failures += self._update_stamps(files, newest_first)
            if self._authority:
                failures += _update_tokens(files, newest_first, self._authority)
            write_index(files, index)
        return index, failures

    def _update_stamps(self, files: KeyValueStore, days: list[Listed]) -> list[str]:
        failures: dict[str, str] = {}  # Only the newest day is reported for each cause.
        down: set[str] = set()
        warnings: dict[tuple[str, ...], str] = {}
        for day in days:
            anchor = day.ots = day.ots or Anchor()
            name = f"{day.date}.ots"
            held = _stored_anchor(files, name, anchor)
            if anchor.status == "attested" or (not held and "stamping" in failures):
                continue
            _import_libraries()
            data = files.read(f"{day.date}.json") or b""
            try:
                stamp = (
                    upgrade_stamp(held, self._follow, down) if held else request_stamp(data, self._calendars)
                )
                is_attested = bool(bitcoin_attestations(stamp, data))
            except (WitnessError, InvalidInputError) as error:
                failures.setdefault("reading" if held else "stamping", f"{name} is {anchor.status}: {error}")
                continue
            if stamp != held:
                files.write(name, stamp)
            _note_first_success(anchor, day)
            anchor.status = "attested" if is_attested else "pending"
            if is_attested:
                continue
            named = {url for _, url in _pending_in(_decode_stamp(stamp))}
            ignored = tuple(sorted(url for url in named if not self._follow(url)))
            if ignored and len(ignored) == len(named):  # The stamp would stay pending for ever.
                failures.setdefault("following", _not_followed(name, ignored))
            elif ignored:
                warnings.setdefault(ignored, _not_followed(name, ignored))
        for warning in warnings.values():
            logger.warning("%s", warning)
        return list(failures.values())

    def _follow(self, url: str) -> Connection | None:
        """Return the connection to a calendar that a stamp names, or None if it may not be asked."""
        if url not in self._followed and PUBLIC_CALENDARS.fullmatch(url):
            self._followed[url] = Connection(url)
        return self._followed.get(url)


def _not_followed(name: str, calendars: Iterable[str]) -> str:
    return (
        f"{name} is pending at {' and '.join(calendars)}, which is not followed; "
        "to follow it, add it to the calendars (--calendar or ARCAEON_CALENDARS)"
    )


def _update_tokens(files: KeyValueStore, days: list[Listed], authority: Connection) -> list[str]:
    failures: list[str] = []
    for day in days:
        anchor = day.tsr = day.tsr or Anchor()
        name = f"{day.date}.tsr"
        if not _stored_anchor(files, name, anchor):
            if failures:
                continue  # An authority that is down is tried only once.
            _import_libraries()
            data = files.read(f"{day.date}.json") or b""
            try:
                files.write(name, request_token(data, authority))
            except WitnessError as error:
                failures.append(f"{name} is missing: {error}")
                continue
        _note_first_success(anchor, day)
        anchor.status = "stamped"
    return failures


def _stored_anchor(files: KeyValueStore, name: str, anchor: Anchor) -> bytes | None:
    """Return an anchor's file. If there is none, mark the anchor as missing, whatever the index said."""
    held = files.read(name)
    if not held:
        anchor.status = "missing"
    return held


def _import_libraries() -> None:
    """Import the optional libraries while forks wait. A fork during an import would hang the child."""
    with forks.postponed():
        import_module("opentimestamps.core.timestamp")
        import_module("rfc3161_client")


def _note_first_success(anchor: Anchor, day: Listed) -> None:
    if anchor.status == "missing":
        anchor.at = clock.now_to_the_second()
        anchor.late = seconds_after(day.date, time.time_ns() / 1e9) > ON_TIME_SECONDS


# OpenTimestamps


class Attestation(NamedTuple):
    """A stamp's claim that the Bitcoin block at this height has this Merkle root."""

    height: int
    merkle_root: bytes


def request_stamp(data: bytes, calendars: Sequence[Connection]) -> bytes:
    """Return a pending stamp of the data. One calendar that answers is enough."""
    from opentimestamps.core.op import OpAppend, OpSHA256
    from opentimestamps.core.timestamp import DetachedTimestampFile, Timestamp

    stamp = DetachedTimestampFile(OpSHA256(), Timestamp(sha256(data).digest()))
    # The random bytes keep the file's own digest from the calendars.
    tip = stamp.timestamp.ops.add(OpAppend(os.urandom(16))).ops.add(OpSHA256())
    failures = []
    for calendar in calendars:
        try:
            _merge_answer(tip, calendar.request("POST", "/digest", content=tip.msg, headers=_OTS_HEADERS))
        except WitnessError as error:
            failures.append(f"{calendar.url}: {error}")
    if len(failures) == len(calendars):
        raise WitnessError("; ".join(failures))
    return _encode_stamp(stamp)


def upgrade_stamp(stamped: bytes, follow: Callable[[str], Connection | None], down: set[str]) -> bytes:
    """Ask a stamp's calendars for the rest of its path, and return the stamp with what they gave.

    `follow` decides which calendars may be asked. `down` collects those that did not answer, so that the
    caller does not wait for them again with its next stamp.
    """
    stamp = _decode_stamp(stamped)
    for node, url in list(_pending_in(stamp)):
        calendar = follow(url)
        if calendar is None or url in down:
            continue
        try:
            _merge_answer(node, calendar.request("GET", f"/timestamp/{node.msg.hex()}", headers=_OTS_HEADERS))
        except Unavailable:
            down.add(url)
        except WitnessError:
            pass  # The digest is not in a block yet, so the stamp stays pending.
    return _encode_stamp(stamp)


def bitcoin_attestations(stamped: bytes, data: bytes) -> list[Attestation]:
    """Return the blocks that a stamp of this data names, oldest first. A pending stamp names none.

    These are only claims until `confirmed_by_header` has checked one.
    """
    from opentimestamps.core.notary import BitcoinBlockHeaderAttestation
    from opentimestamps.core.op import OpSHA256

    stamp = _decode_stamp(stamped)
    if stamp.file_hash_op != OpSHA256() or stamp.file_digest != sha256(data).digest():
        raise InvalidInputError("it is the SHA-256 timestamp of another file")
    return sorted(
        Attestation(each.height, root)
        for root, each in stamp.timestamp.all_attestations()
        if isinstance(each, BitcoinBlockHeaderAttestation)
    )


def confirmed_by_header(attestation: Attestation, header: bytes) -> tuple[str, int] | None:
    """Return the block's hash and time if this header holds the attested root and has its proof of work."""
    block_hash = int.from_bytes(sha256(sha256(header).digest()).digest(), "little")
    bits = int.from_bytes(header[72:76], "little")
    target = (bits & 0xFFFFFF) << 8 * max(0, (bits >> 24) - 3)
    if header[36:68] != attestation.merkle_root or not block_hash <= target <= _EASIEST_TARGET:
        return None
    return f"{block_hash:064x}", int.from_bytes(header[68:72], "little")


def _pending_in(stamp: Any) -> Iterator[tuple[Any, str]]:
    """Yield each node of a stamp that waits for a calendar, with that calendar's URL."""
    from opentimestamps.core.notary import PendingAttestation

    nodes = [stamp.timestamp]
    while nodes:
        node = nodes.pop()
        nodes += node.ops.values()
        for attestation in node.attestations:
            if isinstance(attestation, PendingAttestation):
                yield node, attestation.uri.rstrip("/")


def _merge_answer(node: Any, answer: Answer) -> None:
    """Add the path in a calendar's answer to the node that it continues."""
    from opentimestamps.core.serialize import BytesDeserializationContext, DeserializationError
    from opentimestamps.core.timestamp import Timestamp

    if answer.status >= 500:
        raise answer.unexpected()
    if answer.status != 200 or len(answer.body) > _MAX_CALENDAR_ANSWER_BYTES:
        raise WitnessError(f"it answered {answer.status}, with {len(answer.body):,} bytes")
    try:
        node.merge(Timestamp.deserialize(BytesDeserializationContext(answer.body), node.msg))
    except (DeserializationError, ValueError) as error:
        raise WitnessError(f"its answer is not a timestamp ({error})") from None


def _decode_stamp(stamped: bytes) -> Any:
    from opentimestamps.core.serialize import BytesDeserializationContext, DeserializationError
    from opentimestamps.core.timestamp import DetachedTimestampFile

    try:
        if len(stamped) > _MAX_STAMP_BYTES:
            raise ValueError("it is over 1 MiB")
        return DetachedTimestampFile.deserialize(BytesDeserializationContext(stamped))
    except (DeserializationError, ValueError) as error:
        raise InvalidInputError(f"it is not an OpenTimestamps file ({error})") from None


def _encode_stamp(stamp: Any) -> bytes:
    from opentimestamps.core.serialize import BytesSerializationContext

    context = BytesSerializationContext()
    stamp.serialize(context)
    return bytes(context.getbytes())


# RFC 3161

_GRANTED, _GRANTED_WITH_MODS = b"\0", b"\1"
_CERTIFICATES_TAG = 0xA0


def request_token(data: bytes, authority: Connection) -> bytes:
    """Return the authority's answer for this data, exactly as it came."""
    from rfc3161_client import HashAlgorithm, TimestampRequestBuilder

    builder = TimestampRequestBuilder().data(data).hash_algorithm(HashAlgorithm.SHA256)
    request = builder.cert_request(cert_request=True).nonce(nonce=True).build()
    headers = {"Content-Type": "application/timestamp-query"}
    answer = authority.request("POST", "", content=request.as_bytes(), headers=headers)
    if answer.status != 200:
        raise WitnessError(f"it answered {answer.status}")
    try:
        if _decode_token(answer.body, data).tst_info.nonce != request.nonce:
            raise InvalidInputError("it answers another request")
    except InvalidInputError as error:
        raise WitnessError(f"its answer cannot be used: {error}") from None
    return answer.body


def time_in_token(token: bytes, data: bytes, roots: bytes | None) -> float:
    """Return the Unix time in a token for this data.

    `roots` holds trusted certificates in PEM. If it is given, the authority's signature and certificates are
    checked as of the token's time. Without it, the time is only a claim.
    """
    from cryptography import x509
    from rfc3161_client import VerificationError, VerifierBuilder

    response = _decode_token(token, data)
    if roots is not None:
        try:
            builder = VerifierBuilder()
            for root in x509.load_pem_x509_certificates(roots):
                builder = builder.add_root_certificate(root)
            builder.build().verify_message(response, data)
        except (VerificationError, ValueError) as error:
            raise InvalidInputError(f"it does not verify under those roots ({error})") from None
    return float(response.tst_info.gen_time.timestamp())


def _decode_token(token: bytes, data: bytes) -> Any:
    from rfc3161_client import decode_timestamp_response

    try:
        response = decode_timestamp_response(_normalised(token))
        imprint = response.tst_info.message_imprint.message
    except ValueError as error:
        raise InvalidInputError(f"it is not a granted timestamp ({error})") from None
    if imprint != sha256(data).digest():
        raise InvalidInputError("it is the SHA-256 timestamp of another file")
    return response


def _normalised(token: bytes) -> bytes:
    """Return a TimeStampResp in the form that `rfc3161-client` accepts. Raises `ValueError` if it is none.

    That library wants the status "granted" and the certificates in DER order. Real authorities also answer
    "grantedWithMods", and send their chain in any order. The signature covers neither, and both changes
    keep every length as it is.
    """
    result = bytearray(token)
    (response,) = _der_elements(token, 0, len(token))
    status_info, *content_info = response.children(token)
    status, *_ = status_info.children(token)
    code = token[status.content : status.end]
    if code not in (_GRANTED, _GRANTED_WITH_MODS) or not content_info:
        raise ValueError(f"the authority's status is {code[:4].hex()}")
    result[status.content : status.end] = _GRANTED

    _content_type, wrapper = content_info[0].children(token)
    (signed_data,) = wrapper.children(token)
    for part in signed_data.children(token):
        if token[part.start] == _CERTIFICATES_TAG:
            certificates = [token[each.start : each.end] for each in part.children(token)]
            result[part.content : part.end] = b"".join(sorted(certificates))
    return bytes(result)


class _DerElement(NamedTuple):
    """The offsets of a DER element's tag, of its content, and of its end."""

    start: int
    content: int
    end: int

    def children(self, data: bytes) -> list["_DerElement"]:
        return _der_elements(data, self.content, self.end)


def _der_elements(data: bytes, start: int, end: int) -> list[_DerElement]:
    """Split a range of bytes into the DER elements that fill it. It supports tags of one byte."""
    elements = []
    while start + 2 <= end:
        content = start + 2
        length = data[start + 1]
        if length & 0x80:  # In this form, the low bits give the number of bytes that hold the length.
            content += length & 0x7F
            length = int.from_bytes(data[start + 2 : content])
        elements.append(_DerElement(start, content, content + length))
        start = content + length
    if start != end:
        raise ValueError("it is not DER")
    return elements
