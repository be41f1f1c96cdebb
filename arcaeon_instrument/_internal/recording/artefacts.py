"""Artefacts: a file, a URL or a value that is bound to the record by its digest.

`bind_artefact` makes one, and `verify_artefact` checks one later.
"""

import codecs
import os
import re
import time
from collections.abc import Mapping
from hashlib import file_digest, sha256
from pathlib import Path
from typing import Any, Literal

from arcaeon_instrument._internal import forks
from arcaeon_instrument._internal.ledger import clock
from arcaeon_instrument._internal.ledger.canonical import (
    JSON_C14N,
    RAW_BYTES,
    Row,
    artefact,
    c14n,
    check_artefact,
    storable,
)
from arcaeon_instrument._internal.masking import BUILT_IN, Masker
from arcaeon_instrument.errors import FetchError, InvalidInputError, InvalidTypeError

FETCH_CAP = 25 << 20
TIMEOUT_SECONDS = 30.0  # This applies to each step of a request.
DEADLINE_SECONDS = 300.0  # This applies to the whole download.

_URL = re.compile(r"https?://\S+", re.IGNORECASE)


def bind_artefact(
    source: Any, *, canon: Literal["auto", "raw-bytes", "json-c14n"] = "auto", fetch_cap: int = FETCH_CAP
) -> Row:
    """Return the artefact of bytes, text or a JSON value. Text that is a URL or a file's path is read."""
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
    verdict = reason or "digest_consistent"
    live = "skipped"
    if refetch and not reason:
        live, note = _refetch(artefact, recipe, fetch_cap)
        if live != "skipped":
            verdict = f"live_{live}"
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
    """Read the source again. Return `match`, `mismatch`, `unavailable` or `skipped`, and an explanation."""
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
    mask = Masker(BUILT_IN).text
    shown = mask(storable(url))
    digest, meta = _download(url, shown, cap)
    meta = {"kind": "url", **meta, "final_url": mask(meta["final_url"])}
    return artefact(RAW_BYTES, digest, shown, clock.now_to_the_second(), meta)


def _download(url: str, shown: str, cap: int) -> tuple[str, Row]:
    """Return the SHA-256 of the URL's body, and what the server said about it. Errors quote `shown`."""
    with forks.postponed():
        import httpx  # This import is slow, and few programs need it.

        codecs.lookup("idna")  # The request would import this codec otherwise.
    digest = sha256()
    length = 0
    deadline = time.monotonic() + DEADLINE_SECONDS
    # Nothing is decompressed, so the cap also bounds the memory.
    headers = {"Accept-Encoding": "identity"}
    try:
        with forks.postponed():  # The first client imports its transport.
            client = httpx.Client(follow_redirects=True, timeout=TIMEOUT_SECONDS)
        with client, client.stream("GET", url, headers=headers) as response:
            if not response.is_success:
                raise FetchError(f"{shown} answered {response.status_code} {response.reason_phrase}")
            for chunk in response.iter_raw():
                length += len(chunk)
                if length > cap:
                    raise InvalidInputError(f"{shown} is longer than fetch_cap ({cap} bytes)")
                if time.monotonic() > deadline:
                    raise FetchError(f"{shown} took more than {DEADLINE_SECONDS:g} s")
                digest.update(chunk)
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        raise FetchError(f"{shown} could not be read whole: {type(error).__name__}: {error}") from None
    return digest.hexdigest(), {
        "http_status": response.status_code,
        "content_type": response.headers.get("content-type"),
        "content_length": length,
        "final_url": str(response.url),
    }
