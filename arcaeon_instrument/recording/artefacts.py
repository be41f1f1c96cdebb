"""Binding a source by its digest, and checking it again later."""

import os
import re
from collections.abc import Mapping
from hashlib import file_digest, sha256
from pathlib import Path
from typing import Any, Literal

from arcaeon_instrument import forks
from arcaeon_instrument.errors import InvalidInputError, InvalidTypeError
from arcaeon_instrument.ledger import clock
from arcaeon_instrument.ledger.canonical import Row, c14n
from arcaeon_instrument.ledger.digests import JSON_C14N, RAW_BYTES, artefact, check_artefact
from arcaeon_instrument.ledger.texts import storable
from arcaeon_instrument.masking import BUILT_IN, Masker

FETCH_CAP = 25 << 20

_URL = re.compile(r"https?://\S+", re.IGNORECASE)


def bind_artefact(
    source: Any, *, canon: Literal["auto", "raw-bytes", "json-c14n"] = "auto", fetch_cap: int = FETCH_CAP
) -> Row:
    """Digest a URL's body, a file, bytes, text or a JSON value. A URL or a path in text is read."""
    if canon not in ("auto", "raw-bytes", "json-c14n"):
        raise InvalidInputError(f"canon is {canon!r}; use auto, raw-bytes or json-c14n")
    if isinstance(source, bytes | bytearray | memoryview):
        return _of_bytes(RAW_BYTES, "bytes", bytes(source))
    if isinstance(source, os.PathLike):
        return _of_file(Path(source))
    if isinstance(source, str) and canon != "json-c14n":
        if _URL.fullmatch(source):
            return _of_url(source, fetch_cap)
        if os.path.isfile(source):
            return _of_file(Path(source))
    try:
        if isinstance(source, str) and canon == "raw-bytes":
            return _of_bytes(RAW_BYTES, "text", source.encode())
        return _of_bytes(JSON_C14N, "json", c14n(source))
    except TypeError as error:
        raise InvalidTypeError(f"the source is not JSON: {error}") from None
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(f"the source is not JSON in UTF-8: {error}") from None


def verify_artefact(artefact: Any, *, refetch: bool = False, fetch_cap: int = FETCH_CAP) -> Row:
    """Check that an artefact is well formed and, with `refetch`, that its URL or file still has that digest.

    `live_mismatch` says that the source has changed since, not that the record is false.
    """
    recipe, reason, note = check_artefact(artefact)
    verdict, live = reason or "digest_consistent", "skipped"
    if refetch and not reason:
        live, note = _refetch(artefact, recipe, fetch_cap)
        verdict = verdict if live == "skipped" else f"live_{live}"
    notes = [note] if note else []
    return {
        "verdict": verdict,
        "digest_ok": not reason,
        "reason": reason,
        "recipe": recipe,
        "refetch": live,
        "notes": notes,
    }


def _refetch(bound: Mapping[str, Any], recipe: str | None, cap: int) -> tuple[str, str]:
    try:
        match bound:
            case {"source_meta": {"kind": "url"}, "subject": {"name": str(url)}} if recipe == RAW_BYTES:
                if "[masked:" in url:
                    return (
                        "unavailable",
                        "the URL held a secret, which was masked, so it cannot be fetched again",
                    )
                if not _URL.fullmatch(url):
                    return "unavailable", "only http and https URLs are fetched"
                now = _of_url(url, cap)
            case {"source_meta": {"kind": "file", "path": str(path)}} if recipe == RAW_BYTES:
                now = _of_file(Path(path))
            case _:
                return "skipped", "only a URL or a file can be read again"
    except (OSError, ValueError) as error:
        return "unavailable", str(error)
    if now["digest"] == bound["digest"].lower():
        return "match", ""
    return "mismatch", "the source has changed since it was bound, or the record is false"


def _of_bytes(recipe: str, kind: str, data: bytes) -> Row:
    meta = {"kind": kind, "content_length": len(data)}
    return artefact(recipe, sha256(data).hexdigest(), None, clock.now_to_the_second(), meta)


def _of_file(path: Path) -> Row:
    if path.exists() and not path.is_file():
        raise InvalidInputError(f"{path} is not a regular file")
    with path.open("rb") as file:
        digest = file_digest(file, "sha256").hexdigest()
        meta = {"kind": "file", "path": storable(os.path.abspath(path)), "content_length": file.tell()}
    return artefact(RAW_BYTES, digest, storable(path.name), clock.now_to_the_second(), meta)


def _of_url(url: str, cap: int) -> Row:
    with forks.postponed():
        from arcaeon_instrument.recording.fetch import digest_of_url  # httpx is slow to import

    mask = Masker(BUILT_IN).text
    shown = mask(storable(url))
    digest, meta = digest_of_url(url, shown, cap)
    meta = {"kind": "url", **meta, "final_url": mask(meta["final_url"])}
    return artefact(RAW_BYTES, digest, shown, clock.now_to_the_second(), meta)
