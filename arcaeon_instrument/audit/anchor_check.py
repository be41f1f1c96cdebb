"""Checking a file's timestamps, offline."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

from arcaeon_instrument.audit.proof_check import Check
from arcaeon_instrument.errors import InvalidInputError
from arcaeon_instrument.proof.days.day_file import Day
from arcaeon_instrument.proof.days.index import ON_TIME_SECONDS, require_anchors_extra, seconds_after


class AnchorTrust(NamedTuple):
    headers: Sequence[bytes] = ()  # of Bitcoin blocks
    roots: bytes | None = None  # of timestamp authorities, in PEM


def check_anchors(data: bytes, ots: bytes | None, tsr: bytes | None, trust: AnchorTrust) -> Iterator[Check]:
    """What the reader brings a header or a root for has to be there."""
    for name, stamp, check, expected in (
        ("OpenTimestamps", ots, _bitcoin, bool(trust.headers)),
        ("RFC 3161", tsr, _authority, trust.roots is not None),
    ):
        if stamp is None:
            if expected:
                yield Check(False, f"there is an {name} anchor")
            continue
        try:
            require_anchors_extra()
        except InvalidInputError as error:
            yield Check(None, f"the {name} anchor: {error}")
            continue
        try:
            yield check(stamp, data, trust)
        except InvalidInputError as error:
            yield Check(False, f"the {name} anchor is sound: {error}")


def _bitcoin(stamp: bytes, data: bytes, trust: AnchorTrust) -> Check:
    from arcaeon_instrument.proof.days import opentimestamps

    attested = opentimestamps.attestations(stamp, data)
    if not attested:
        return Check(None, "the OpenTimestamps anchor is pending, which proves nothing yet")
    if not trust.headers:
        return Check(
            None, f"the OpenTimestamps anchor: give --block-header of Bitcoin block {attested[0].height}"
        )
    for claim in attested:
        for header in trust.headers:
            if confirmed := opentimestamps.confirmed(claim, header):
                block, moment = confirmed
                when = _when(moment, data)
                return Check(True, f"anchored in Bitcoin block {claim.height} ({block}), {when}")
    return Check(
        False, f"a header that was given is that of the attested Bitcoin block, {attested[0].height}"
    )


def _authority(stamp: bytes, data: bytes, trust: AnchorTrust) -> Check:
    from arcaeon_instrument.proof.days import rfc3161

    moment = rfc3161.time_in(stamp, data, trust.roots)
    if trust.roots is None:
        return Check(None, "the RFC 3161 anchor's signature: give --tsa-root")
    return Check(True, f"anchored by the timestamp authority, {_when(moment, data)}")


def _when(moment: float, data: bytes) -> str:
    said = f"at {datetime.fromtimestamp(moment, UTC):%Y-%m-%d %H:%M:%S} UTC"
    with suppress(InvalidInputError):
        if (delay := seconds_after(Day.parse(data).date, moment)) > ON_TIME_SECONDS:
            return f"{said}; LATE, {delay / 86_400:.1f} days after the day ended"
    return said
